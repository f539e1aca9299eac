"""One command trains the shipped architecture, and one probability gives `score` and `found`."""

import json

import pytest
import torch
from helpers import CUP, LEFT_CAT, PPGN_TWICE, RIGHT_CAT, iou, process, write_rows
from PIL import Image
from safetensors.torch import load_file

import ppgn
from ppgn import models
from ppgn.modeling.taxonomy import read_taxonomy

pytestmark = pytest.mark.downloads

SMALL = {"image.size": 128, "data.phrases_per_step": 6, "data.rehearsal": 0}


def test_the_default_preset_trains_without_object_boxes(labelled, tmp_path, capsys):
    settings = SMALL | {"train.min_steps": 25, "data.held_out": 0}
    ppgn.train(labelled, tmp_path / "model", settings=settings)
    assert "no object boxes" in capsys.readouterr().err
    stored = load_file(tmp_path / "model" / "model.safetensors")
    assert set(stored) == set(models.get_stored_weights(models.read_model("default")))
    results = [row for row in ppgn.load(tmp_path / "model").predict(labelled) if row["box"]]
    assert sum(iou(row["box"], row["prediction"]["box"]) >= 0.5 for row in results) >= 4


def test_more_proposals_than_candidates_are_refused(labelled, tmp_path):
    with pytest.raises(ppgn.InputError, match="image.size=64 gives 20 candidate boxes"):
        ppgn.train(labelled, tmp_path / "model", settings={"image.size": 64, "k": 30})


@pytest.fixture
def data(photos, tmp_path):
    """Expressions and object boxes of the same four images."""
    rows, images, annotations = [], [], []
    for index in range(4):
        Image.open(photos / "cats.jpg").save(tmp_path / f"{index}.jpg", quality=90 + index)
        images.append({"id": index, "file_name": f"{index}.jpg", "width": 1040, "height": 480})
        for side, box in (("left", LEFT_CAT), ("right", RIGHT_CAT)):
            rows.append({"image": f"{index}.jpg", "phrase": f"brown cat on the {side}", "box": box})
            bbox = ppgn.Box(*box).to_xywh()
            annotations.append({"id": len(rows), "image_id": index, "category_id": 1, "bbox": bbox})
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    instances = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "instances.json").write_text(json.dumps(instances))
    return [write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "instances.json"]


def test_two_processes_train_the_default_preset(data, photos, tmp_path):
    settings = SMALL | {"data.held_out": 0.5, "train.max_steps": 10, "reasoner_train.max_steps": 5}
    settings["image.size"] = 64  # whose two views have different counts of patches, both under 16
    options = [f"--set={key}={value}" for key, value in settings.items()]
    command = *PPGN_TWICE, "train", *data, "--preset=default", "--device=cpu", *options
    completed = process(*command, "-o", tmp_path / "model")
    assert completed.returncode == 0, completed.stderr
    for stage in ("instances", "proposer+ranker", "reasoner"):
        assert f"{stage}: step" in completed.stderr
    stored = load_file(tmp_path / "model" / "model.safetensors")
    assert stored["heads.reasoner.correction.3.weight"].any()  # zeros until trained
    assert ppgn.load(tmp_path / "model").generate(photos / "cats.jpg", "left cat")


def test_object_boxes_train_each_module_of_the_decision_stage(data, photos, tmp_path):
    settings = {"stages": "reasoner", "data.held_out": 0.5, "reasoner_train.max_steps": 5}
    ppgn.train(data, tmp_path / "model", start="fast", settings=settings)

    before, after = (
        load_file(models.find_model(name) / "model.safetensors")
        for name in ("fast", tmp_path / "model")
    )
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"grounder", "reasoner"}
    for layer in ("grounder.instance_scorer.mlp.4", "reasoner.correction.3"):  # zeros until trained
        assert after[f"heads.{layer}.weight"].any()
    match = ppgn.load(tmp_path / "model").locate(photos / "cats.jpg", "where is the left cat?")
    assert match.box.iou(LEFT_CAT) >= 0.5


@pytest.mark.parametrize("phrase", ["cup", "spoon", "giraffe", "the cup on the saucer"])
def test_locate_and_locate_all_agree(phrase, grounder, photos):
    match = grounder.locate(photos / "coffee.jpg", phrase)
    best = grounder.locate_all(photos / "coffee.jpg", phrase, threshold=0)[0]
    assert best.score == pytest.approx(match.score, abs=0.005) and iou(best.box, match.box) > 0.9
    assert match.found == (match.score >= grounder.config.calibration.match_threshold)


def test_a_typo_is_corrected(grounder, photos):
    expected, actual = grounder.locate(photos / "coffee.jpg", ["the spoon", "the spoom"])
    assert actual.found and actual.box == expected.box


@pytest.mark.parametrize(
    "phrase", ["zorblax", 'the cup that says "hello"', "the cup next to a giraffe"]
)
def test_an_unverifiable_phrase_is_refused(phrase, grounder, photos):
    cup, refused = grounder.locate(photos / "coffee.jpg", ["the cup", phrase])
    assert cup.found and iou(cup.box, CUP) >= 0.5 and not refused.found


def test_a_narrower_name_is_no_synonym(grounder, photos):
    woman, baby = grounder.locate(photos / "astronaut.jpg", ["woman", "baby"])
    assert woman.found and not baby.found
    assert grounder.locate(photos / "cat.jpg", "animal").found
    taxonomy = read_taxonomy()
    assert taxonomy.indices["gorilla"] not in taxonomy.compatible[taxonomy.indices["monkey"]]
