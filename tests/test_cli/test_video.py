import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import CASES, CUP, FAST, iou, needs_data, parse, ppgn_cli, process
from PIL import Image

from refcore.backbones.transformer import ClipLayer
from refcore.images.video import read_frames

pytestmark = pytest.mark.downloads

ONE_16_16, ONE_2_30 = 1 << 16, 1 << 30  # the display matrix's fixed-point formats


def write_video(path, frames, times=None, matrix=None, aspect_ratio=1):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("h264", 10, {"preset": "ultrafast"})
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].size
        encoder.time_base, encoder.sample_aspect_ratio = Fraction(1, 100), Fraction(aspect_ratio)
        if matrix:
            a, b, c, d = (ONE_16_16 * value for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, ONE_2_30])
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)
            frame.pts = round(100 * (times[index] if times else index / 10))
            frame.time_base = encoder.time_base
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_rows_and_drawn_frames_keep_variable_timestamps(suffix, photos, tmp_path):
    frames = [Image.new("RGB", (800, 400), "white") for _ in range(6)]
    for index, frame in enumerate(frames):
        frame.paste(Image.open(photos / "coffee.jpg"), (30 * index, 0))
    video = write_video(tmp_path / "pan.mp4", frames, [0, 0.1, 0.2, 0.3, 9, 9.1])
    drawn = tmp_path / f"drawn{suffix}"
    rows = parse(
        ppgn_cli("locate", video, "the cup", *FAST, "--every", 2, "--json", "--draw", drawn).stdout
    )
    assert [(row["frame"], row["time"]) for row in rows] == [(0, 0), (2, 0.2), (4, 9)]
    for row in rows:
        assert iou(row["prediction"]["box"], np.add(CUP, [30 * row["frame"], 0] * 2)) >= 0.5
    drawn_frames = list(read_frames(drawn, 1))
    assert [frame.seconds for frame in drawn_frames] == [0, 0.2, 9]
    table = np.s_[330:, :100]
    assert np.asarray(drawn_frames[0].image)[table].mean((0, 1)) == pytest.approx(
        np.asarray(frames[0])[table].mean((0, 1)), abs=4
    )


@pytest.mark.parametrize(
    ("transpose", "matrix"),
    [
        ("ROTATE_90", (0, 1, -1, 0)),  # a phone in portrait orientation
        ("ROTATE_270", (0, -1, 1, 0)),
        ("FLIP_LEFT_RIGHT", (-1, 0, 0, 1)),
        ("FLIP_TOP_BOTTOM", (1, 0, 0, -1)),
        ("TRANSPOSE", (0, 1, 1, 0)),
    ],
)
def test_frames_apply_the_display_matrix_and_aspect_ratio(transpose, matrix, photos, tmp_path):
    image = Image.open(photos / "coffee.jpg")
    transposed = image.transpose(Image.Transpose[transpose])
    squeezed = transposed.resize((transposed.width // 2, transposed.height))
    (frame,) = read_frames(write_video(tmp_path / "a.mp4", [squeezed], None, matrix, 2), 1)
    assert np.abs(np.asarray(frame.image, float) - image).mean() < 8


@needs_data
def test_truncated_video_yields_its_frames_and_an_error():
    result = ppgn_cli(
        "locate", CASES / "odd-files/cut.mp4", "woman", *FAST, "--every", 20, "--json", status=1
    )
    *rows, last = parse(result.stdout)
    assert [row["frame"] for row in rows] == [0, 20, 40] and "breaks off at 1.9" in last["error"]


def test_video_truncated_between_frames_is_reported(photos, tmp_path):
    video = write_video(
        tmp_path / "a.mkv", [Image.open(photos / "coffee.jpg").rotate(n) for n in range(30)]
    )
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "breaks off" in ppgn_cli("locate", video, "cup", *FAST, "--every", 99, status=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_4k_video_is_not_held_in_memory(tmp_path):
    video = write_video(tmp_path / "4k.mp4", [Image.new("RGB", (3840, 2160), "grey")] * 70)
    code = "from ppgn_cli.main import main; main(standalone_mode=False); print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    options = *FAST, "--device", "cpu", "--set", "reasoner.closer_look=false"
    result = process(sys.executable, "-c", code, "locate", video, "cup", *options)
    *lines, kilobytes = result.stdout.splitlines()
    assert len(lines) == 70 and int(kilobytes) < 2_500_000


def test_static_camera_encodes_fewer_patches_and_stays_accurate(photos, tmp_path, monkeypatch):
    scene, cat = (
        Image.open(photos / "coffee.jpg").resize((960, 640)),
        Image.open(photos / "cat.jpg").resize((210, 140)),
    )
    frames = [scene.copy() for _ in range(6)]
    for index, frame in enumerate(frames[1:]):
        frame.paste(cat, (20 + 25 * index, 480))
    frames.append(Image.open(photos / "cat.jpg").resize(scene.size))  # a scene cut
    token_counts, forward = [], ClipLayer.forward

    def count_tokens(layer, hidden_states, *arguments, **options):
        token_counts.append(hidden_states.shape[1] * (hidden_states.shape[2] == 768))
        return forward(layer, hidden_states, *arguments, **options)

    monkeypatch.setattr(ClipLayer, "forward", count_tokens)
    video = write_video(tmp_path / "still.mp4", frames)
    first, *moving, cut = (
        row["prediction"]
        for row in parse(
            ppgn_cli("locate", video, "cat", "--set", "reasoner.closer_look=false", "--json").stdout
        )
    )
    assert not first["found"] and iou(cut["box"], (0, 0, 900, 640)) > 0.5
    for index, prediction in enumerate(moving):
        assert (
            prediction["found"]
            and iou(prediction["box"], np.add((20, 480, 230, 620), [25 * index, 0] * 2)) > 0.5
        )
    assert sum(token_counts) < 0.65 * len(frames) * 12 * 290
