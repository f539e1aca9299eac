"""Each kind of phrase that people type, on photos that no model trained on."""

import itertools
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import CASES, CUP, DATA, FAST, ROOT, iou, needs_data, parse, ppgn_cli, process
from PIL import Image

import ppgn

pytestmark = pytest.mark.downloads

WILD = DATA / "wild"


@pytest.mark.parametrize(
    ("phrase", "parts"),
    [
        (
            "Where is the red cup?",
            {"request": "where is the", "subject": "cup", "attributes": "red"},
        ),
        ("the old man's tie", {"subject": "tie", "landmark": "old man's"}),
        ("tank top", {"subject": "tank top"}),
        ("woman in red top", {"subject": "woman", "relation": "in", "landmark": "red top"}),
        ("a cup that isn't blue", {"subject": "cup", "attributes": "blue", "negation": "isn't"}),
        ("third llama from the left", {"subject": "llama", "place": "third left"}),
    ],
)
def test_parts(phrase, parts, grounder, photos):
    found = grounder.locate(photos / "coffee.jpg", phrase).parts
    assert {name: words for name, words in found._asdict().items() if words} == parts


@pytest.mark.parametrize("model", ["default", "fast", "sot"])
def test_a_request_answers_as_its_bare_phrase(model, photos):
    phrases = ["spoon", "where is the spoon?", "Please show me the spoon.", "is there a spoon here"]
    bare, *requests = ppgn.load(model).locate(photos / "coffee.jpg", phrases)
    assert bare.found and all(iou(item.box, bare.box) > 0.99 for item in requests)


def test_ordinals_count_from_either_side(grounder, tmp_path):
    process(sys.executable, ROOT / "examples/demo_photo.py", tmp_path / "photo.jpg")
    phrases = ["second cat from the left", "third cat from the left", "third cat from the right"]
    matches = grounder.locate(tmp_path / "photo.jpg", phrases)
    assert [round((match.box.x1 - 520) / 193) for match in matches] == [1, 2, 0]


def test_a_small_object_in_a_large_image(grounder, photos):
    large = Image.fromarray(
        np.tile(np.array(Image.open(photos / "cat.jpg"))[:40, :40], (60, 80, 1))
    )
    large.paste(Image.open(photos / "coffee.jpg").resize((180, 120)), (2400, 500))
    match = grounder.locate(large, "cup")
    assert match.found and iou(match.box, np.multiply(CUP, 0.3) + [2400, 500] * 2) >= 0.5


def test_a_refusal_never_has_a_high_score(grounder, photos):
    names = "guitar bear violin bus pizza bowl vase mug woman kitten helmet flag".split()
    matches = [
        m for name in ("cat", "coffee") for m in grounder.locate(photos / f"{name}.jpg", names)
    ]
    refused = [match.score for match in matches if not match.found]
    assert len(refused) > 12 and max(refused) < 0.5


def test_the_demo_is_right(tmp_path):
    completed = process(
        "make", "--silent", "--assume-old=.venv/ready", "demo", f"OUT={tmp_path}", cwd=ROOT
    )
    outputs = dict(line.split(": ") for line in completed.stdout.splitlines()[:-1])
    expected = {  # model-labelled
        "the woman in orange": [20, 15, 365, 512],
        "where is the cup?": [715, 22, 885, 225],
        "second cat from the left": [713, 330, 899, 494],
    }
    for phrase, box in expected.items():
        assert iou(parse(outputs.pop(phrase).rpartition(" ")[0])[0], box) >= 0.5
    assert outputs and all(output.startswith("not found") for output in outputs.values())


@needs_data
@pytest.mark.parametrize(
    ("image", "phrase", "box"),
    [
        (WILD / "coffee.jpg", "trumpet", None),
        (WILD / "truck.jpg", "the green truck", None),
        (WILD / "demo4.jpg", "a dog on a sofa", None),
        (CASES / "bear-on-dog/dog.jpg", "bear", None),
        (WILD / "dog.jpg", "where is the dog?", [0, 221, 425, 533]),
        (WILD / "nusc.jpg", "find the red car", [749, 440, 915, 531]),
        (WILD / "demo4.jpg", "the dog that isn't black", [454, 189, 643, 581]),
        (WILD / "zidane.jpg", "the man's ear", [500, 295, 542, 352]),
        (WILD / "zidane.jpg", "the pointing hand", [951, 403, 1152, 495]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_peoples_photos(image, phrase, box, grounder):
    match = grounder.locate(image, phrase)
    assert match.found == bool(box) and (not box or iou(match.box, box) >= 0.5)


@needs_data
@pytest.mark.parametrize(
    ("image", "phrase", "box"),
    [
        ("strip/strip.jpg", "toaster", [2990, 123, 3140, 373]),
        ("whole-board/board.png", "pawn", [696, 440, 764, 538]),
    ],
)
def test_a_small_object_is_not_mistaken_for_its_surroundings(image, phrase, box, exact_grounder):
    assert iou(exact_grounder.locate(CASES / image, phrase).box, box) >= 0.5


@needs_data
def test_a_long_request(grounder):
    phrase = (CASES / "long-phrase/phrase.txt").read_text()
    assert (
        iou(grounder.locate(CASES / "long-phrase/elephants.jpg", phrase).box, [0, 17, 600, 500])
        >= 0.5
    )


@needs_data
def test_every_match_labels_each_object_once(grounder, exact_grounder):
    classes = (CASES / "eighty-classes/classes.txt").read_text().splitlines()
    zebras = grounder.locate_all(CASES / "eighty-classes/zebras.jpg", classes)
    assert [match.phrase for match in zebras] == ["zebra"] * 2
    assert len(grounder.locate_all(CASES / "plural-count/cats.jpg", "cats")) == 3
    vehicles = exact_grounder.locate_all(
        CASES / "near-synonyms/street.jpg", ["car", "truck", "van"]
    )
    assert len(vehicles) >= 4
    assert max(iou(a.box, b.box) for a, b in itertools.combinations(vehicles, 2)) < 0.7
    assert len(grounder.locate_all(WILD / "boats.jpg", "boat", threshold=0.03)) > 20


def test_two_cats_at_the_default_threshold(grounder, photos):
    assert len(grounder.locate_all(photos / "cats.jpg", "cat")) == 2


def test_a_part_or_a_description_is_not_suppressed(grounder, photos):
    scene, phrases = grounder.encode(photos / "cat.jpg"), ["cat", "eye", "brown cat"]
    together = grounder.locate_all(scene, phrases, threshold=0.05)
    for phrase in phrases:
        alone = grounder.locate_all(scene, phrase, threshold=0.05)[0]
        best = max(match.score for match in together if match.phrase == phrase)
        assert best == pytest.approx(alone.score, abs=0.005)


@needs_data
def test_benchmark_scores_every_match_as_pycocotools_does(tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ground_truth = COCO(DATA / "coco/instances_val.json")
    images = ground_truth.dataset["images"][:3]
    boxes = [item for image in images for item in ground_truth.imgToAnns[image["id"]]]
    ground_truth.dataset |= {"info": {}, "images": images, "annotations": boxes}
    ground_truth.createIndex()
    (data := tmp_path / "instances.json").write_text(json.dumps(ground_truth.dataset))
    (summary,) = parse(
        ppgn_cli("benchmark", data, "--images", DATA / "coco", "--all", "--json", *FAST).stdout
    )

    ids, grounder = (
        {ground_truth.cats[box["category_id"]]["name"]: box["category_id"] for box in boxes},
        ppgn.load("fast"),
    )
    results = [
        result
        for image in images
        for result in grounder.locate_all(
            next(DATA.glob(f"coco/val/{Path(image['file_name']).name}")), ids, 0.001
        ).to_coco(image["id"], ids)
    ]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert (
        summary["ap50"] == pytest.approx(100 * evaluation.stats[1], abs=0.5) and summary["f1"] > 20
    )


def count_encodings(grounder, monkeypatch):
    calls, encode = [], grounder.predictor.pipeline.encode_pixels
    monkeypatch.setattr(
        grounder.predictor.pipeline,
        "encode_pixels",
        lambda pixels: calls.append(len(pixels)) or encode(pixels),
    )
    return calls


def test_only_tiles_with_a_small_candidate_are_encoded(photos, monkeypatch):
    grounder = ppgn.load("fast", "cpu")
    calls = count_encodings(grounder, monkeypatch)
    large = Image.open(photos / "cat.jpg").resize((3600, 2400))
    assert len(grounder.locate_all(large, "cat")) == 1 and len(calls) == 1

    large = Image.open(photos / "coffee.jpg").resize((3600, 2400))
    large.paste(Image.open(photos / "astronaut.jpg").resize((330, 330)), (3100, 100))
    calls.clear()
    best, *_ = grounder.locate_all(large, "person")
    assert best.box.iou(ppgn.Box(3100, 100, 3360, 430)) >= 0.5 and 1 < len(calls) <= 4


def test_redaction_encodes_every_tile(photos, tmp_path, monkeypatch):
    grounder = ppgn.load("fast", "cpu")
    calls = count_encodings(grounder, monkeypatch)
    Image.open(photos / "cat.jpg").resize((1500, 1000)).save(tmp_path / "large.jpg")
    ppgn.blur(tmp_path / "large.jpg", "cat", tmp_path / "blurred.jpg", model=grounder)
    assert len(calls) == 1 + 2 * 2


def test_matches_blur_what_only_a_tile_shows(photos):
    large = Image.open(photos / "coffee.jpg").resize((2400, 1600))
    large.paste(Image.open(photos / "cat.jpg").resize((1200, 800)), (0, 800))
    large.paste(Image.open(photos / "cat.jpg").resize((180, 120)), (2100, 70))
    matches = ppgn.load("fast").locate_all(large, "cat")
    assert all(match.box.x1 < 2100 for match in matches)
    pickled = pickle.dumps(matches)
    assert len(pickled) < 10_000 and pickle.loads(pickled) == matches
    for each in (matches, pickle.loads(pickled)):
        changed = (np.asarray(each.blur(large)) != np.asarray(large)).any(2)
        assert changed[90:170, 2130:2250].mean() > 0.9
