"""The library inside someone else's program."""

import errno
import io
import os
import pickle
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import CUP, iou, process
from PIL import Image, ImageSequence

import ppgn
from ppgn import models
from refcore.io import hub

pytestmark = pytest.mark.downloads

HOST = """
import ctypes, logging, random, sys, threading, numpy, torch
libraries, open_library = [], ctypes.CDLL
ctypes.CDLL = lambda name, *rest, **options: libraries.append(name) or open_library(name, *rest, **options)

def state():
    threads = [torch.get_num_threads()]
    fresh = threading.Thread(target=lambda: threads.append(torch.get_num_threads()))
    fresh.start(), fresh.join()
    levels = [logging.getLogger(name).level for name in ("", "transformers", "torch.onnx")]
    return threads, levels, random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

torch.set_num_threads(2)
before = state()
import ppgn
results = ppgn.load("fast", device="cpu").predict(sys.argv[1])
first = next(results)
assert state() == before
assert len([first, *results]) == 6 and state() == before
assert None not in libraries, "the C library was opened, as for mallopt"
assert not torch.distributed.is_initialized()
"""


def test_it_leaves_the_process_and_its_launcher_alone(labelled):
    launcher = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "none"}
    completed = process(
        sys.executable, "-c", HOST, labelled, env=os.environ | launcher, timeout=200
    )
    assert completed.returncode == 0, completed.stderr


def moving_cup(photos):
    for shift in (0, 150, 300):
        frame = Image.new("RGB", (900, 400), "white")
        frame.paste(Image.open(photos / "coffee.jpg"), (shift, 0))
        yield frame


def from_a_gif(frames):
    first, *remaining = frames
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=remaining)
    return ImageSequence.Iterator(Image.open(file))


def from_a_camera(frames):
    array = np.zeros((400, 900, 3), np.uint8)
    for frame in frames:
        array[:] = frame
        yield array


def from_a_buffer(frames):
    file = io.BytesIO()
    for frame in frames:
        file.seek(0)
        frame.save(file, "BMP")
        yield file


@pytest.mark.parametrize("source", [from_a_gif, from_a_camera, from_a_buffer])
def test_each_frame_of_a_reused_image_gets_its_own_box(source, photos):
    grounder, encoded = ppgn.load("fast"), []
    rows = (
        {"image": frame, "phrase": "coffee cup"}
        for frame in source(moving_cup(photos))
        for _ in "ab"
    )
    encoder = grounder.predictor.network.image_encoder
    with encoder.register_forward_hook(lambda _, inputs, out: encoded.append(len(inputs[0]))):
        results = list(grounder.predict(rows))
    assert sum(encoded) <= 13  # each frame and its three tiles once, and a GPU's padding
    for result, shift in zip(results, (0, 0, 150, 150, 300, 300), strict=True):
        assert iou(result["prediction"]["box"], np.add(CUP, [shift, 0] * 2)) >= 0.5


def test_a_file_that_is_saved_over_while_rows_stream_is_named(grounder, photos, tmp_path):
    def rows():
        for name in ("cat.jpg", "coffee.jpg"):
            yield {"image": shutil.copy(photos / name, tmp_path / "frame.jpg"), "phrase": "cup"}

    first, second = grounder.predict(rows())
    assert "changed before it was read" in first["error"] and second["prediction"]["found"]


def test_autocast_and_pickling_change_no_answer(photos):
    grounder = ppgn.load("fast", settings={"k": 3})
    copy, arguments = pickle.loads(pickle.dumps(grounder)), (photos / "coffee.jpg", "the cup")
    with torch.autocast(grounder.device.type):
        match = copy.locate(*arguments)
    assert match == grounder.locate(*arguments) and len(match.proposals) == 3


def test_results_are_written_in_any_format(grounder, labelled, tmp_path):
    ppgn.write(grounder.predict(labelled), tmp_path / "mine.csv", "labels")
    assert next(iter(ppgn.Data(str(tmp_path / "mine.csv")))).boxes[0].iou(CUP) >= 0.5
    with pytest.raises(ppgn.InputError, match="already exists"):
        ppgn.write([], tmp_path / "mine.csv")


def test_a_download_onto_a_full_disk_says_so(monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ppgn.InputError, match="no room on the disk"):
        hub.fetch_file("someone/model", "config.json")


def test_a_revision_picks_one_upload_of_a_hub_model(tmp_path, monkeypatch):
    commits = {"v1": "fast", "v2": "sot", "fast": "fast", "sot": "sot"}
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda repository, name, revision: models.SHIPPED_DIRECTORY / commits[revision] / name,
    )
    assert [models.find_model(f"someone/model@{tag}").name for tag in ("v1", "v2")] == [
        "fast",
        "sot",
    ]
