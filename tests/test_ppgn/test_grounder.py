"""The shipped models, through the Python interface, on real photos."""

import io
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import CAT, CUP, LEFT_CAT, RIGHT_CAT, iou, needs_data, on_first_images, real_rows
from PIL import Image, ImageOps

import ppgn
from ppgn import models

pytestmark = pytest.mark.downloads


@pytest.fixture(scope="module")
def cats(grounder, photos):
    return grounder.encode(photos / "cats.jpg")


@pytest.mark.parametrize("model", ["default", "accurate", "fast", "sot"])
def test_each_shipped_model_finds_objects_and_is_small(model, photos):
    grounder = ppgn.load(model)
    left, right, absent = grounder.locate(
        photos / "cats.jpg", ["the left cat", "cat on the right", "a traffic light"]
    )
    assert left.found and left.box.iou(LEFT_CAT) >= 0.5
    assert right.found and right.box.iou(RIGHT_CAT) >= 0.5
    assert not absent.found and absent.score < left.score
    both = ppgn.load(model, precision="float32").locate(
        photos / "cats.jpg", "two cats"
    )  # a near tie
    assert both.box.iou(ppgn.Box(30, 60, 1011, 420)) >= 0.7
    size = sum(path.stat().st_size for path in models.find_model(model).iterdir())
    assert size <= (8 * 2**20 if model == "accurate" else 6_500_000)


def test_left_and_right_swap_in_the_mirror(grounder, photos):
    image = Image.open(photos / "cats.jpg")
    left, right = grounder.locate(image, ["the left one", "the right one"])
    mirrored_left, mirrored_right = grounder.locate(
        ImageOps.mirror(image), ["the left one", "the right one"]
    )
    assert left.box.iou(LEFT_CAT) >= 0.5 and right.box.iou(RIGHT_CAT) >= 0.5
    assert mirrored_left.box.iou(ppgn.Box(29, 120, 440, 420)) >= 0.5
    assert mirrored_right.box.iou(ppgn.Box(600, 60, 1010, 360)) >= 0.5


def test_the_answer_is_the_subject_and_not_another_noun(grounder, photos):
    woman = grounder.locate(photos / "astronaut.jpg", "a woman in an orange suit")
    assert woman.box.iou(ppgn.Box(20, 15, 365, 512)) >= 0.5
    spoon, cup = grounder.locate(
        photos / "coffee.jpg", ["the spoon next to the cup", "the cup next to the spoon"]
    )
    assert spoon.box.iou(ppgn.Box(322, 65, 425, 328)) >= 0.5
    assert cup.box.iou(CUP) >= 0.5


def test_what_is_not_there_is_not_found(grounder, photos):
    assert not grounder.locate(photos / "cat.jpg", "bear").found
    assert (
        grounder.locate(photos / "astronaut.jpg", ["a giraffe", "A dog", "the bicycle"]).found == []
    )
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8)
    for image in (noise, np.zeros_like(noise), np.full_like(noise, 255)):
        assert (
            grounder.locate(
                image, ["dog", "the man on the left", "a red car", "the left one", "sky", "shirt"]
            ).found
            == []
        )


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_a_phrase_alone_and_in_a_mixed_batch(photos, two_threads):
    alone = ppgn.load().locate(photos / "coffee.jpg", "the cup")
    others = [
        {"image": photos / name, "phrase": phrase}
        for name in ("cats.jpg", "coffee.jpg")
        for phrase in ("the cup of coffee on a saucer", "cup")
    ]
    *_, batched = ppgn.load().predict(
        [*others, {"image": photos / "coffee.jpg", "phrase": "the cup"}]
    )
    tolerance = 1 if torch.cuda.is_available() else 0.02
    assert batched["prediction"]["box"] == pytest.approx(alone.box, abs=tolerance)
    assert batched["prediction"]["score"] == pytest.approx(alone.score, abs=tolerance / 50)


@pytest.mark.parametrize(
    "spelling", ["The Cat On The LEFT ", "“the cat”, on the left.", "thé cät on the left 🐈"]
)
def test_spelling_makes_no_difference(grounder, cats, spelling):
    assert (
        grounder.locate(cats, spelling).to_dict()
        == grounder.locate(cats, "the cat on the left").to_dict()
    )


@pytest.mark.parametrize("words", [14, 15, 40, 200])
def test_the_last_word_of_a_long_phrase_counts(grounder, cats, words):
    filler = itertools.islice(
        itertools.cycle("that we all saw there some time ago and".split()), words - 5
    )
    left, right = grounder.locate(
        cats,
        [
            f"the cat {middle} on the {side}"
            for middle in [" ".join(filler)]
            for side in ("left", "right")
        ],
    )
    assert left.box.iou(LEFT_CAT) >= 0.5 and right.box.iou(RIGHT_CAT) >= 0.5
    assert left.word_attention[-1].word == "left"


@pytest.mark.parametrize("size", [(1920, 1080), (1080, 1920), (3000, 300), (60, 40)])
def test_boxes_are_in_the_images_own_pixels(grounder, photos, size):
    match = grounder.locate(Image.open(photos / "coffee.jpg").resize(size), "the cup")
    assert iou(match.box, np.multiply(CUP, [size[0] / 600, size[1] / 400] * 2)) >= 0.5


def test_one_pixel_shows_nothing(grounder):
    assert not grounder.locate(Image.new("RGB", (1, 1), "red"), "the cup").found


def test_left_is_the_viewers_left(grounder, photos):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.open(photos / "cats.jpg").transpose(Image.Transpose.ROTATE_90).save(
        file, "JPEG", exif=exif
    )
    for source in (file.getvalue(), Image.open(file)):
        assert grounder.locate(source, "the left cat").box.iou(LEFT_CAT) >= 0.5


def test_the_stages_apart_give_what_locate_gives(grounder, cats):
    proposals = grounder.generate(cats, "right cat")
    assert [proposal.score for proposal in proposals] == sorted(
        (proposal.score for proposal in proposals), reverse=True
    )
    assert grounder.generate(cats, "right cat", k=3) == proposals[:3]
    ranked, located = (
        grounder.rank(cats, "right cat", proposals),
        grounder.locate(cats, "right cat"),
    )
    assert (ranked.box, ranked.found) == (located.box, located.found)
    assert ranked.score == pytest.approx(located.score, abs=2e-3)


def test_every_match_and_its_other_forms(grounder, cats, photos):
    matches = grounder.locate_all(cats, ["bus", "cat"])
    first, second = sorted(match.box for match in matches)
    assert first.iou(LEFT_CAT) >= 0.5 and second.iou(RIGHT_CAT) >= 0.5
    best = matches[0]
    x1, y1, x2, y2 = best.box
    assert matches.to_coco(9)[0] == {
        "image_id": 9,
        "category_id": 2,
        "bbox": pytest.approx([x1, y1, x2 - x1, y2 - y1]),
        "score": best.score,
    }
    assert list(map(float, matches.to_yolo(cats.size).split()[:5])) == pytest.approx(
        [1, (x1 + x2) / 2080, (y1 + y2) / 960, (x2 - x1) / 1040, (y2 - y1) / 480], abs=1e-5
    )
    assert matches.to_pipeline()[0] == {
        "score": best.score,
        "label": "cat",
        "box": {"xmin": int(x1), "ymin": int(y1), "xmax": int(x2), "ymax": int(y2)},
    }
    assert matches.crops(photos / "cats.jpg")[0].size == pytest.approx((x2 - x1, y2 - y1), abs=2)
    detections = matches.to_supervision()
    assert detections.xyxy[0].tolist() == pytest.approx(best.box) and detections[
        "class_name"
    ].tolist() == ["cat", "cat"]
    assert grounder.locate_all(cats, "bus").to_supervision().xyxy.shape == (0, 4)


def test_predict_streams_and_encodes_each_image_once(photos):
    grounder, encoded = ppgn.load("fast", settings={"reasoner.closer_look": False}), []
    grounder.predictor.network.image_encoder.register_forward_hook(
        lambda module, inputs, output: encoded.append(len(inputs[0]))
    )
    endless = (
        {"image": photos / name, "phrase": "cat", "n": n}
        for n, name in enumerate(itertools.cycle(["cat.jpg", "cats.jpg"]))
    )
    assert [result["n"] for result in itertools.islice(grounder.predict(endless), 200)] == list(
        range(200)
    )
    assert sum(encoded) == 2


def test_threads_share_a_grounder(grounder, cats):
    phrases = [
        f"{side} {noun}"
        for side in ("left", "right")
        for noun in ("kitten", "animal", "pet", "eye")
    ]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda phrase: grounder.locate(cats, phrase).box, phrases))
    assert together == [grounder.locate(cats, phrase).box for phrase in phrases]


def test_misuse_is_named(grounder, cats, photos):
    calls = {
        "empty": lambda: grounder.locate(cats, " "),
        "limit": lambda: grounder.locate(cats, "cat " * 401),
        "no English": lambda: grounder.locate(cats, "слон"),
        "has no English": lambda: grounder.locate(cats, "大象"),
        "calibration.bias would have no effect": lambda: ppgn.load(
            settings={"calibration.bias": 1}
        ),
        "train.epochs would have no effect": lambda: ppgn.load(settings={"train.epochs": 1}),
        "must be text": lambda: grounder.locate(cats, None),
        "gone.jpg": lambda: grounder.locate(photos / "gone.jpg", "cat"),
        "no boxes": lambda: grounder.rank(cats, "cat", []),
        "0..1": lambda: grounder.rank(cats, "cat", [[0.1, 0.1, 0.5, 0.5]]),
        "another image encoder": lambda: ppgn.load("fast").locate(cats, "cat"),
        "no ranker": lambda: ppgn.load("sot").rank(cats, "cat", [CAT]),
        "default, fast, sot": lambda: ppgn.load("defualt"),
        "ppgn train DATA --preset ppgn-paper": lambda: ppgn.load("ppgn-paper"),
        "device": lambda: ppgn.load(device="abacus"),
    }
    for cause, call in calls.items():
        with pytest.raises(ppgn.InputError, match=cause):
            call()


def test_a_damaged_or_newer_model_is_refused(tmp_path):
    directory = shutil.copytree(models.find_model("fast"), tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    for change, cause in (
        ({"format": 4}, "upgrade ppgn"),
        ({"ranker": {"width": 64}}, "do not fit"),
    ):
        (directory / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ppgn.InputError, match=cause):
            ppgn.load(directory)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "model.safetensors").write_bytes(
        (directory / "model.safetensors").read_bytes()[:50_000]
    )
    with pytest.raises(ppgn.InputError, match="damaged.*download or copy it again"):
        ppgn.load(directory)


@needs_data
@pytest.mark.parametrize(
    ("name", "image_count", "floor"),
    [("refcoco/refcoco_val.jsonl", 25, 0.72), ("flickr8k/entities_val.jsonl", 12, 0.62)],
)
def test_accuracy_on_the_first_val_images(grounder, name, image_count, floor):
    results = list(grounder.predict(on_first_images(real_rows(name), image_count)))
    assert (
        np.mean([iou(result["box"], result["prediction"]["box"]) >= 0.5 for result in results])
        >= floor
    )
