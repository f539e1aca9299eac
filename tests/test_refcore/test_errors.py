"""Bad input raises an `InputError` that names its cause; a bug raises its own exception."""

import contextlib
import copy
import functools
import json
import operator
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from helpers import process
from PIL import Image

from ppgn import Data, InputError
from refcore.data.checks import check_rows
from refcore.data.readers import coco, dialects, yolo
from refcore.data.readers.captions import read_caption_results, read_captions
from refcore.data.text import normalize_phrase
from refcore.io import hub

BOX, POINTS = [1, 2, 9, 8], [[1, 2], [9, 8]]
IMAGE = {"id": 1, "file_name": "a.jpg", "width": 16, "height": 12}
INSTANCES = {
    "info": {"ppgn_images": "."},
    "images": [IMAGE | {"model_labelled": "x"}],
    "categories": [{"id": 1, "name": "dog"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": BOX, "iscrowd": 0, "attributes": {"rotation": 9}}],
}  # fmt: skip
DOCUMENTS = {
    "coco.json": INSTANCES,
    "grefcoco/instances.json": INSTANCES,
    "grefcoco/grefs(unc).json": [{"split": "val", "image_id": 1, "ann_id": [1], "sentences": [{"sent": "dog", "sent_id": 1}]}],
    "mdetr.json": {"images": [IMAGE | {"caption": "dog"}], "annotations": [{"image_id": 1, "bbox": BOX, "tokens_positive": [[0, 3]]} for _ in range(2)]},
    "labelme.json": {"imagePath": "a.jpg", "imageData": None, "imageWidth": 16, "imageHeight": 12, "shapes": [{"label": "dog", "points": POINTS, "shape_type": "circle", "group_id": 1}]},
    "odvg.jsonl": {"filename": "a.jpg", "width": 16, "height": 12, "detection": {"instances": [{"bbox": BOX, "category": "dog"}]}, "grounding": {"regions": [{"bbox": [BOX], "phrase": "dog"}]}},
    "rows.jsonl": {"image": "a.jpg", "phrase": "dog", "box": BOX, "boxes": [BOX], "crowd_boxes": [], "masks": [[]]},
    "columns.jsonl": {"image": "a.jpg", "class": "dog", "x": 1, "y": 1, "w": 2, "h": 2, "image_width": 16, "image_height": 12, "time": 0},
    "bbox.jsonl": {"image": "a.jpg", "phrase": "dog", "bbox": [8, 8, 4, 2]},
    "minigpt.jsonl": {"img_id": "a_1", "sents": "dog", "bbox": BOX},
    "jxu124.jsonl": {"raw_image_info": '{"file_name": "a.jpg"}', "sentences": [{"sent": "dog"}], "bbox": BOX, "image_id": 1},
    "lmms.jsonl": {"question_id": 1, "answer": ["dog"], "file_name": "a.jpg", "bbox": BOX},
    "referit_bbox.json": {"a_1": BOX},
    "referit_query_val.json": {"a_1": ["dog"]},
    "yolo/data.yaml": {"names": {"0": "dog"}, "path": ".", "train": ["."], "val": ".", "model_labelled": {"a.txt": "x"}},
    "captions.json": {"images": [IMAGE], "annotations": [{"image_id": 1, "caption": "dog"}]},
    "captions_karpathy.json": {"images": [{"imgid": 1, "filename": "a.jpg", "filepath": "", "split": "val", "sentences": [{"raw": "dog"}]}]},
}  # fmt: skip
REPLACEMENTS = [None, "", "x\0\ud800", -1, 10**400, float("nan"), [], [[]], {}, {"x": 1}]


def list_key_paths(value, prefix=()):
    yield prefix
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value))[:1]:
            yield from list_key_paths(value[key], (*prefix, key))


def list_mutations(document):
    """Each copy of `document` in which one value is replaced or deleted."""
    yield from REPLACEMENTS
    for *parent_keys, key in filter(None, list_key_paths(document)):
        for replacement in (*REPLACEMENTS, ...):
            mutation = copy.deepcopy(document)
            parent = functools.reduce(operator.getitem, parent_keys, mutation)
            parent.pop(key) if replacement is ... else operator.setitem(parent, key, replacement)
            yield mutation


@pytest.fixture
def directory(tmp_path):
    for name, document in DOCUMENTS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(document))
    for name in ("a.jpg", "yolo/a.jpg"):
        Image.new("RGB", (16, 12)).save(tmp_path / name)
    (tmp_path / "yolo/a.txt").write_text("0 .5 .5 .5 .5")
    return tmp_path


def read_rows(directory, name):
    if name.startswith("grefcoco"):
        data = Data("grefcoco:val", directory, directory)
        return [*data, *data.read_object_rows()]
    data = Data(directory / name.replace("referit_bbox", "referit_query_val"))
    return read_captions(data, "val") if name.startswith("captions") else list(data)


@pytest.mark.parametrize("name", DOCUMENTS)
def test_malformed_file_raises_only_input_errors(name, directory):
    assert {(row.phrase, row.error) for row in read_rows(directory, name)} == {("dog", None)}
    for mutation in list_mutations(DOCUMENTS[name]):
        (directory / name).write_text(json.dumps(mutation))
        try:
            messages = [row.error for row in read_rows(directory, name) if row.error]
        except InputError as error:
            messages = [str(error)]
        assert all(str(directory) in text or "grefcoco:" in text for text in messages), mutation


def test_malformed_caption_results_are_reported(tmp_path):
    (path := tmp_path / "results.json").write_text('[{"image_id": 1, "caption": "a dog"}]')
    assert read_caption_results(path) == [{"image_id": 1, "caption": "a dog"}]
    path.write_text('[{"image_id": 1}]')
    with pytest.raises(InputError, match=r"results.json: \[0\] lacks the field 'caption'"):
        read_caption_results(path)


def test_message_names_the_file_the_field_and_the_value(directory):
    annotation = INSTANCES["annotations"][0] | {"bbox": [1, 2, "wide", 4]}
    (directory / "coco.json").write_text(json.dumps(INSTANCES | {"annotations": [annotation]}))
    with pytest.raises(InputError, match=r"coco.json: annotations\[0\].bbox\[2\] is 'wide'; it should be a valid number"):  # fmt: skip
        read_rows(directory, "coco.json")


@pytest.mark.parametrize("error_type", [TypeError, KeyError, ValueError])
@pytest.mark.parametrize(
    ("module", "function", "name"),
    [(coco, "_parse_box", "coco.json"), (yolo, "_parse_instance", "yolo"), (dialects, "translate_fields", "rows.jsonl")],
)  # fmt: skip
def test_bug_in_a_reader_is_not_blamed_on_the_file(
    module, function, name, error_type, directory, monkeypatch
):
    def raise_error(*_):
        raise error_type("bug")

    monkeypatch.setattr(module, function, raise_error)
    with pytest.raises(error_type) as raised:
        read_rows(directory, name)
    assert raised.type is error_type


def test_problem_kind_does_not_depend_on_the_message(tmp_path):
    rows = [{"image": ["Dropbox"], "phrase": "dog"}, {"image": "a.jpg", "phrase": "dog", "box": 1}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    problems = check_rows(list(Data(tmp_path / "rows.json")))
    assert [problem.kind for problem in problems] == ["bad row", "bad box"]


def test_phrase_with_a_lone_surrogate_is_rejected():
    with pytest.raises(InputError, match=r"lone surrogate '\\ud83d'"):
        normalize_phrase("cat \ud83d")


@contextlib.contextmanager
def serve_hub_error(status, error_code):
    """Yield the endpoint of a local server that answers every request with that error."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", error_code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "error_code", "expected_message"),
    [
        (403, "GatedRepo", "is gated"),
        (401, "RepoNotFound", "does not exist or is private"),
        (404, "RevisionNotFound", "revision 'v2' does not exist"),
        (404, "EntryNotFound", "no such file"),
        (429, "", "rate limit"),
        (503, "", "HTTP 503"),
    ],
)
def test_hub_error_names_its_cause(status, error_code, expected_message, tmp_path, monkeypatch):
    with serve_hub_error(status, error_code) as endpoint:
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=endpoint, cache_dir=tmp_path, token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client's retries
        with pytest.raises(InputError, match=f"someone/model: .*{expected_message}"):
            hub.fetch_file("someone/model", "config.json", "v2")


def test_hub_is_reached_with_a_timeout_of_decades(tmp_path):
    script = "from refcore.io import hub; hub.fetch_file('someone/model', 'config.json')"
    with serve_hub_error(404, "EntryNotFound") as endpoint:
        variables = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        completed = process(sys.executable, "-c", script, env=os.environ | variables)
    assert "the repository has no such file" in completed.stderr
