"""`Grounder.stream`, `--track`, and the conversions of results."""

import gc
import io
import itertools
import pickle
import shutil
import weakref
from fractions import Fraction

import numpy as np
import pytest
from helpers import CUP, FAST, parse, ppgn_cli
from PIL import Image, ImageColor, ImageOps

import ppgn
from refcore.images import video
from refcore.images.drawing import get_track_colour

pytestmark = pytest.mark.downloads

FRAME_COUNT = 12


@pytest.fixture(scope="module")
def fast():
    return ppgn.load("fast", settings={"reasoner.closer_look": False})


def get_cat_boxes(index):
    """They swap sides."""
    x = 20 + 30 * index
    return ppgn.Box(x, 10, x + 260, 205), ppgn.Box(380 - x, 235, 640 - x, 430)


@pytest.fixture(scope="module")
def frames(photos):
    cat = Image.open(photos / "cat.jpg").crop((0, 0, 400, 300)).resize((260, 195))
    images = [Image.new("RGB", (640, 440), "white") for _ in range(FRAME_COUNT)]
    for index, image in enumerate(images):
        for sprite, box in zip((cat, ImageOps.grayscale(cat)), get_cat_boxes(index), strict=True):
            image.paste(sprite, box[:2])
    return images


@pytest.fixture(scope="module")
def clip(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "cats.mp4"
    with video.write_frames(path) as add_frame:
        for index, image in enumerate(frames):
            add_frame(video.VideoFrame(index, index / 10, image, Fraction(10)))
    return path


def test_description_follows_its_object_with_one_encoding_per_frame(fast, clip):
    grounder, encoded = ppgn.load("fast"), []
    grounder.predictor.network.image_encoder.register_forward_hook(
        lambda module, inputs, output: encoded.append(1)
    )
    untracked = list(grounder.stream(clip, "the cat on the left", every=11))
    assert untracked[-1].matches[0].box.iou(get_cat_boxes(11)[1]) > 0.5
    untracked_count = len(encoded)
    list(grounder.stream(clip, "the cat on the left", track=True, every=11))
    assert len(encoded) == 2 * untracked_count

    results = list(fast.stream(clip, "the cat on the left", track=True, every=3))
    assert [(r.path, r.frame, r.time) for r in results] == [(clip, i, i / 10) for i in range(12)]
    for result in results:
        (match,) = result.matches
        assert match.track_id == 1 and match.box.iou(get_cat_boxes(result.frame)[0]) > 0.5
        assert result.rows[0]["prediction"]["track_id"] == 1


def test_results_decode_video_frames_in_any_order(fast, clip, frames):
    results = pickle.loads(pickle.dumps(list(fast.stream(clip, "cat", track=True, every=11))))
    for index in (7, 9, 2):
        assert np.abs(np.asarray(results[index].image, float) - frames[index]).mean() < 3
    assert Image.open(io.BytesIO(results[9]._repr_png_())).size == (640, 440)


def test_mot_output_and_drawn_colours_follow_the_tracks(clip, tmp_path):
    ppgn_cli(
        "locate", clip, "cat", *FAST, "--set", "reasoner.closer_look=false", "--all", "--every", 3,
        "--format", "mot", "-o", tmp_path / "tracks.txt", "--draw", tmp_path / "drawn.mp4",
    )  # fmt: skip
    table = np.loadtxt(tmp_path / "tracks.txt", delimiter=",")
    assert table.shape == (2 * FRAME_COUNT, 10) and (table[:, 7:] == -1).all()
    drawn, pairs = list(video.read_frames(tmp_path / "drawn.mp4", 1)), set()
    for frame, track_id, x, y, width, height in table[:, :6].astype(int).tolist():
        ious = [box.iou(ppgn.Box(x, y, x + width, y + height)) for box in get_cat_boxes(frame - 1)]
        pairs.add((track_id, np.argmax(ious)))
        edge = np.asarray(drawn[frame - 1].image, float)[y + height // 2, x : x + 3]
        colour = ImageColor.getrgb(get_track_colour(track_id))
        assert max(ious) > 0.5 and np.abs(edge - colour).max(1).min() < 50
    assert len(pairs) == len(dict(pairs)) == 2


def test_numbered_files_are_tracked_in_order_past_a_damaged_one(frames, tmp_path):
    for index in (8, 9, 11):
        frames[index].save(tmp_path / f"{index}.png")
    (tmp_path / "10.png").write_text("damaged")
    result = ppgn_cli(
        "locate", tmp_path, "the cat on the right", *FAST, "--track", "--format", "csv", status=1
    )
    header, *rows = (line.split(",") for line in result.stdout.splitlines())
    assert header[-2:] == ["frame", "track_id"] and "10.png: not an image" in result.stderr
    assert [row[-2:] for row in rows] == [["0", "1"], ["1", "1"], ["2", ""], ["3", "1"]]


def test_endless_camera_yields_promptly_and_survives_a_bad_frame(fast, frames):
    buffer, read_indices = np.zeros((440, 640, 3), np.uint8), []

    def read_camera():
        for index in itertools.count():
            buffer[:] = frames[index % FRAME_COUNT]
            read_indices.append(index)
            yield None if index == 1 else buffer

    stream = fast.stream(read_camera(), "cat", all=True, track=True)
    first = next(stream)
    assert read_indices == [0]
    bad, last = itertools.islice(stream, 2)
    assert "NoneType" in bad.error and (bad.frame, bad.image, bad.matches) == (1, None, [])
    assert np.array_equal(first.image, frames[0]) and (last.frame, last.path) == (2, None)
    for result in (first, last):
        assert sorted(result.matches.to_supervision().tracker_id) == [1, 2]


def test_damaged_video_frame_has_an_error_and_is_written_black(fast, clip, tmp_path, monkeypatch):
    def read_frames(path, stride, read=video.read_frames):
        for frame in itertools.islice(read(path, stride), 3):
            yield frame._replace(error="frame 1 is damaged") if frame.number == 1 else frame

    with monkeypatch.context() as patch:
        patch.setattr(video, "read_frames", read_frames)
        rows = ppgn.blur(clip, "cat", tmp_path / "out.mp4", model=fast)
    assert [row.get("error") for row in rows] == [None, "frame 1 is damaged", None]
    assert {match["track_id"] for match in rows[0]["matches"]} <= {
        match["track_id"] for match in rows[2]["matches"]
    }
    written = video.read_frames(tmp_path / "out.mp4", 1)
    assert [np.mean(frame.image) < 5 for frame in written] == [False, True, False]


def test_directory_gives_the_rows_of_the_command(photos, tmp_path):
    shutil.copy(photos / "coffee.jpg", tmp_path / "b.jpg")
    (tmp_path / "a.jpg").write_bytes(b"")
    bad, good = results = list(ppgn.load("fast").stream(tmp_path, ["the cup", "the spoon"]))
    assert "empty file" in bad.error and (good.error, good.frame) == (None, None)
    assert good.matches[0].box.iou(CUP) > 0.5 and good.image.size == (600, 400)
    output = ppgn_cli("locate", tmp_path, "the cup", "the spoon", *FAST, "--json", status=1)
    assert parse(output.stdout) == bad.rows + good.rows
    ppgn.write(results, tmp_path / "out.csv")
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cat.jpg", "this is a single image"),
        (".", r"astronaut.jpg is 512×512 and .*cat.jpg is 451×300"),
    ],
)
def test_tracking_without_frames_is_refused(name, reason, fast, photos):
    with pytest.raises(ppgn.InputError, match=reason):
        fast.stream(photos / name, "cat", track=True)
    assert "--track needs" in ppgn_cli("locate", photos / name, "cat", "--track", status=1).stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bus . car .", ["bus", "car"]),
        ("a cat. a remote control.", ["a cat", "a remote control"]),
        ("the St. Bernard", ["the St. Bernard"]),
        ("Mr. Bean.", ["Mr. Bean."]),
    ],
)
def test_grounding_dino_class_lists_are_split(text, expected, fast, frames):
    assert fast.locate_all(frames[0], text).phrases == expected


def test_predict_on_an_image_points_to_locate(fast, frames):
    for image in ("x.jpg", "x.mp4", frames[0]):
        with pytest.raises(ppgn.InputError, match="use `locate"):
            fast.predict(image)


def test_slices_arrays_and_single_matches(photos):
    image, absent = photos / "coffee.jpg", ppgn.Match("dog", ppgn.Box(0, 0, 9, 9), 0.1, False)
    matches = ppgn.Matches([absent, cup := ppgn.Match("cup", CUP, 0.75, True, track_id=7)])
    assert isinstance(matches[1:], ppgn.Matches) and matches[1:].to_coco(0)[0]["category_id"] == 2
    assert (matches.xyxy.tolist(), matches.scores.tolist()) == ([list(CUP)], [0.75])
    assert matches[:1].xyxy.shape == (0, 4) and cup.to_supervision().tracker_id.tolist() == [7]
    assert cup.crop(image).size == (242, 290) and cup.draw(image) == matches.draw(image)
    with pytest.raises(ppgn.InputError, match="'dog' was not found"):
        absent.crop(image)


def test_labels_do_not_hide_the_boxes_of_a_crowd():
    corners = [(x, y) for y in range(40, 400, 24) for x in range(10, 600, 24)]
    matches = ppgn.Matches(
        ppgn.Match("face", ppgn.Box(x, y, x + 20, y + 20), 0.9, True) for x, y in corners
    )
    drawn = np.asarray(matches.draw(Image.new("RGB", (640, 480), "white")))
    assert all((drawn[y + 10, x + 10] == 255).all() for x, y in corners)
    assert (drawn[:38] < 255).any()  # the labels above the first row


def test_results_show_their_image_without_keeping_it(fast, photos):
    scene = fast.encode(Image.open(photos / "coffee.jpg").resize((2400, 1600)))
    matches, reference = fast.locate(scene, ["the cup"]), weakref.ref(scene.source.source)
    del scene
    gc.collect()
    shown = [Image.open(io.BytesIO(each._repr_png_())) for each in (matches[0], matches[:0])]
    assert reference() is None and shown[0].size == (640, 427) and shown[0] != shown[1]
    copy = pickle.loads(pickle.dumps(matches))
    assert copy == matches and copy._repr_png_() is None and copy[0]._repr_png_() is None
