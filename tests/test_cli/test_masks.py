import json
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import CUP, DATA, FAST, needs_data, parse, ppgn_cli, write_rows
from PIL import Image, ImageDraw
from pycocotools import mask as coco

import ppgn
from refcore.backbones.sam import Sam
from refcore.images.video import read_frames

pytestmark = pytest.mark.downloads


def compute_mask_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def compute_mean_gradient(image, box):
    return np.abs(np.diff(np.asarray(image.convert("L").crop(box), float))).mean()


def test_sam_encodes_an_image_once_and_only_if_a_match_is_found(grounder, photos, monkeypatch):
    calls, embed = [], Sam.embed
    monkeypatch.setattr(Sam, "embed", lambda *arguments: calls.append(1) or embed(*arguments))
    scene = grounder.encode(photos / "coffee.jpg")
    assert grounder.locate(scene, "a giraffe", masks=True).mask is None and not calls
    cup = grounder.locate(scene, "the cup", masks=True)
    matches = grounder.locate_all(scene, ["spoon", "cup"], masks=True)
    ranked = grounder.rank(scene, "cup", [CUP, [0, 0, 50, 50]], masks=True)
    assert len(calls) == 1
    assert cup.mask.shape == (400, 600) and cup.mask.dtype == bool
    assert (
        cup.mask[45, 290]
        and not cup.mask[20, 175]
        and compute_mask_iou(cup.mask, ranked.mask) > 0.7
    )
    assert (matches.to_supervision().mask == [match.mask for match in matches]).all()


def test_small_object_in_a_large_image_keeps_its_shape(grounder):
    star = [
        (2000 + radius * np.sin(angle), 900 + radius * np.cos(angle))
        for angle, radius in zip(np.arange(10) * np.pi / 5, [50, 20] * 5, strict=True)
    ]
    image, truth = Image.new("RGB", (4000, 3000), "white"), Image.new("1", (4000, 3000))
    ImageDraw.Draw(image).polygon(star, "navy")
    ImageDraw.Draw(truth).polygon(star, 1)
    (mask,) = grounder.segment(image, [truth.getbbox()])
    assert compute_mask_iou(coco.decode(mask) > 0, np.asarray(truth)) > 0.8


def test_masks_are_written_to_rows_drawings_and_cutouts(photos, tmp_path):
    image, drawn = photos / "coffee.jpg", tmp_path / "drawn.png"
    cup, absent = parse(
        ppgn_cli(
            "locate", image, "cup", "giraffe", *FAST, "--masks", "--json", "--draw", drawn
        ).stdout
    )
    mask = coco.decode(cup["prediction"]["mask"]) > 0
    assert "mask" not in absent["prediction"]
    changed = (np.asarray(Image.open(drawn)) != np.asarray(Image.open(image))).any(2)
    assert changed[mask].mean() > 0.99 and changed[~mask].mean() < 0.1

    rows = write_rows(
        tmp_path / "rows.jsonl",
        [{"image": image, "phrase": "cup", "proposals": [cup["prediction"]["box"]]}],
    )
    ppgn_cli("rank", rows, *FAST, "--format", "cutouts", "-o", tmp_path / "cut")
    alpha = np.asarray(Image.open(tmp_path / "cut" / "coffee.jpg-1-cup.png").getchannel("A"))
    assert set(np.unique(alpha)) == {0, 255}
    assert (alpha > 0).sum() == pytest.approx(mask.sum(), rel=0.01)
    assert (
        "does not support masks"
        in ppgn_cli("predict", rows, "--masks", "--format", "csv", status=1).stderr
    )


def test_blur_redacts_every_match_and_strips_metadata(photos, tmp_path):
    (directory := tmp_path / "images").mkdir()
    exif = Image.Exif()
    exif[0x010F] = "secret maker"
    for name in ("cats", "coffee"):
        Image.open(photos / f"{name}.jpg").save(
            directory / f"{name}.jpg", exif=exif, comment="secret", xmp=b"secret"
        )
    stderr = ppgn_cli("locate", directory, "cat", *FAST, "--blur", tmp_path / "out").stderr
    assert "coffee.jpg" in stderr and "cats.jpg" not in stderr
    before, after = (Image.open(parent / "cats.jpg") for parent in (directory, tmp_path / "out"))
    for face in ((130, 130, 380, 330), (660, 190, 910, 390)):
        assert compute_mean_gradient(after, face) < 0.1 * compute_mean_gradient(before, face)
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_blurred_video_keeps_its_timestamps_and_audio(suffix, photos, tmp_path):
    cat, times = Image.open(photos / "cat.jpg").resize((448, 300)), [0, 0.1, 0.2, 0.9]
    with av.open(str(tmp_path / "in.mp4"), "w") as container:
        container.metadata["title"] = "secret"
        video_stream = container.add_stream("h264", 10)
        audio_stream = container.add_stream("aac", 44100, layout="mono")
        video_stream.codec_context.width, video_stream.codec_context.height = cat.size
        audio_stream.metadata["handler_name"] = "secret"
        for image, time in zip([cat, *[Image.new("RGB", cat.size)] * 2, cat], times, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = round(10 * time), Fraction(1, 10)
            container.mux(video_stream.encode(frame))
        tone = np.sin(np.arange(44100, dtype=np.float32) * 2 * np.pi * 440 / 44100)[None] / 2
        frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
        frame.sample_rate, frame.pts = 44100, 0
        container.mux([*audio_stream.encode(frame), *audio_stream.encode(), *video_stream.encode()])
    output = tmp_path / f"out{suffix}"
    stderr = ppgn_cli("locate", tmp_path / "in.mp4", "cat", *FAST, "--blur", output).stderr
    assert "nothing was found" not in stderr  # the region persists through the black frames
    frames = list(read_frames(output, 1))
    assert [frame.seconds for frame in frames] == times and b"secret" not in output.read_bytes()
    assert compute_mean_gradient(
        frames[3].image, (100, 70, 350, 270)
    ) < 0.2 * compute_mean_gradient(cat, (100, 70, 350, 270))
    with av.open(str(output)) as container:
        rate = container.streams.audio[0].codec_context.sample_rate
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert len(samples) / rate == pytest.approx(1, abs=0.06)
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, abs=2)


@needs_data
def test_benchmark_scores_the_masks_of_a_refer_directory(tmp_path):
    instances = json.loads((DATA / "coco/masks_val.json").read_text())
    names = {category["id"]: category["name"] for category in instances["categories"]}
    largest = sorted(
        (
            annotation
            for annotation in instances["annotations"]
            if names[annotation["category_id"]] in ("cat", "dog", "bus", "train", "bear")
        ),
        key=lambda annotation: -annotation["area"],
    )[:3]
    refs = [
        {"ann_id": [annotation["id"]], "image_id": annotation["image_id"], "split": "val", "sentences": [{"sent": names[annotation["category_id"]], "sent_id": 0}]}
        for annotation in largest
    ]  # fmt: skip
    (tmp_path / "grefcoco").mkdir()
    (tmp_path / "grefcoco/grefs(unc).json").write_text(json.dumps(refs))
    (tmp_path / "grefcoco/instances.json").write_text(json.dumps(instances))
    path_options = "--data-root", tmp_path, "--images", DATA / "coco"
    (summary,) = parse(
        ppgn_cli("benchmark", "grefcoco:val", *path_options, *FAST, "--masks", "--json").stdout
    )
    assert 60 < summary["mask_iou"] < 99 and 60 < summary["mask_oiou"] < 99
    assert (
        "no masks"
        in ppgn_cli("benchmark", DATA / "coco/names_val.jsonl", "--masks", status=1).stderr
    )


def test_pulled_directory_contains_sam(photos, tmp_path, monkeypatch):
    ppgn_cli("models", "pull", "fast", "--masks", "-o", tmp_path / "model")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", None)
    assert ppgn.load(tmp_path / "model").locate(photos / "cat.jpg", "cat", masks=True).mask.any()
