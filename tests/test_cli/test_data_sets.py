import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import supervision
from helpers import DATA, FAST, iou, needs_data, ppgn_cli, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from pycocotools import mask as coco
from pycocotools.coco import COCO

import ppgn
from ppgn.writers.formats import CAPTION_FORMATS
from refcore import masks
from refcore.data.readers.captions import read_captions
from refcore.data.readers.coco import DetectionsFile
from refcore.data.text import normalize_phrase

NAMES = ["white-rook", "no", "007", "hard hat: yellow"]
SIZE = (64, 48)
INSTANCE = st.tuples(st.integers(0, 40), st.integers(0, 30), arrays(bool, (3, 4)).filter(np.any))
IMAGES = st.lists(
    st.lists(st.lists(INSTANCE, max_size=2), min_size=4, max_size=4), min_size=1, max_size=3
)


def make_results(directory, images, with_masks):
    """Result rows, and their boxes and masks by (image, class)."""
    rows, expected = [], {}
    (directory / "images").mkdir()
    for i, by_class in enumerate(images):
        Image.new("RGB", SIZE).save(path := directory / "images" / f"{i}.png")
        for name, instances in zip(NAMES, by_class, strict=True):
            rles = [
                masks.encode(bitmap.repeat(6, 0).repeat(6, 1), (x, y), SIZE)
                for x, y, bitmap in instances
            ]
            boxes = [
                [x, y, x + w, y + h] for x, y, w, h in (coco.toBbox(rle).tolist() for rle in rles)
            ]
            matches = [
                {"box": box, "score": 0.5} | ({"mask": rle} if with_masks else {})
                for box, rle in zip(boxes, rles, strict=True)
            ]
            rows.append({"image": str(path), "phrase": name, "matches": matches})
            expected |= {(path.name, name): (boxes, rles)} if instances else {}
    return rows, expected


@given(arrays(bool, (5, 4)), st.integers(0, 2), st.integers(0, 2), st.integers(0, 2))
def test_cropped_mask_encoding_matches_pycocotools(patch, left, top, padding):
    full_mask = np.pad(patch, ((top, padding), (left, padding)))
    rle = masks.encode(patch, (left, top), full_mask.shape[::-1])
    assert (
        rle["counts"].encode()
        == coco.encode(np.asfortranarray(full_mask.astype(np.uint8)))["counts"]
    )


@pytest.mark.parametrize("format", ["coco-dataset", "yolo", "labels"])
@settings(max_examples=12)
@given(IMAGES, st.booleans())
def test_written_data_set_round_trips_and_loads_in_other_tools(format, images, with_masks):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        rows, expected = make_results(directory, images, with_masks)
        path = (
            directory
            / {"coco-dataset": "set.json", "yolo": "labels", "labels": "rows.jsonl"}[format]
        )
        ppgn.write(rows, path, format)

        read_rows = list(ppgn.Data(str(path)))
        assert {
            row.image.name for row in read_rows if row.image.exists() and row.model_labelled
        } == {f"{n}.png" for n in range(len(images))}
        actual = {(row.image.name, row.fields["phrase"]): row for row in read_rows if row.boxes}
        assert actual.keys() == expected.keys()
        for key, (boxes, rles) in expected.items():
            assert np.allclose(actual[key].boxes, boxes, atol=0.01)
            for expected_rle, mask in (
                zip(rles, actual[key].masks, strict=True) if with_masks else ()
            ):
                assert coco.iou([expected_rle], [masks.from_coco(mask, SIZE)], [0]) >= (
                    0.88 if format == "yolo" else 1
                )

        if format == "yolo":
            dataset = supervision.DetectionDataset.from_yolo(
                str(directory / "images"), str(path), str(path / "data.yaml")
            )
        elif format == "coco-dataset":
            dataset, coco_api = (
                supervision.DetectionDataset.from_coco(str(directory / "images"), str(path)),
                COCO(path),
            )
            assert [coco_api.cats[i]["name"] for i in range(1, 5)] == NAMES
            assert not with_masks or all(
                coco_api.annToMask(ann).sum() == ann["area"] for ann in coco_api.anns.values()
            )
        else:
            return
        assert dataset.classes == NAMES and len(dataset) == len(images)
        for (image, name), (boxes, _) in expected.items():
            detections = dataset.annotations[str(directory / "images" / image)]
            assert np.allclose(
                detections.xyxy[detections.class_id == NAMES.index(name)], boxes, atol=0.01
            )
            assert (detections.mask is not None) == with_masks


PHRASE = st.builds(
    "{}{}x{}".format,
    st.sampled_from(["", "=", "'", "-", '"', "@"]),
    st.text('ab ,;"|é\n', max_size=4),
    st.sampled_from(["", ",", '"', " 1,5"]),
)
CORNER = st.integers(0, 10**6).map(lambda value: value / 100)
BOXES = st.lists(st.builds(lambda x, y: [x, y, x + 7, y + 0.5], CORNER, CORNER), max_size=3, unique_by=tuple)  # fmt: skip


@pytest.mark.parametrize(
    ("format", "name"), [("csv", "r.csv"), ("labels", "r.csv"), ("labels", "r.jsonl")]
)
@settings(max_examples=20)
@given(st.dictionaries(PHRASE, st.tuples(PHRASE, BOXES), min_size=1, max_size=3))
def test_written_rows_round_trip(format, name, labels):
    labels = {f"{stem}.jpg".strip(): label for stem, label in labels.items()}
    results = [
        {"image": image, "phrase": phrase, "matches": [{"box": box, "score": 1} for box in boxes]}
        for image, (phrase, boxes) in labels.items()
    ]
    with tempfile.TemporaryDirectory() as directory:
        ppgn.write(results, Path(directory, name), format)
        rows = list(ppgn.Data(Path(directory, name)))
    assert [(row.image.name, row.phrase, list(map(list, row.boxes))) for row in rows] == [
        (image, normalize_phrase(phrase), boxes) for image, (phrase, boxes) in labels.items()
    ]


@settings(max_examples=20)
@given(st.integers(0, 10**6), PHRASE, BOXES)
def test_written_results_round_trip(image_id, phrase, boxes):
    matches = [{"box": box, "score": 1 / rank} for rank, box in enumerate(boxes, 1)]
    result = {"image": f"{image_id:012}.jpg", "phrase": phrase, "matches": matches}
    with tempfile.TemporaryDirectory() as directory:
        ppgn.write([result], Path(directory, "r.jsonl"))
        ppgn.write([result], Path(directory, "r.json"), "coco")
        (row,) = ppgn.Data(Path(directory, "r.jsonl"))
        detections = DetectionsFile(Path(directory, "r.json")).get_detections(row)
    assert row.fields == result
    assert detections == [match | {"box": pytest.approx(match["box"])} for match in matches]


@settings(max_examples=20)
@given(PHRASE)
def test_written_caption_table_round_trips(caption):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "captions.csv")
        CAPTION_FORMATS["csv"].write([{"image": "a.jpg", "caption": caption}], path.parent, path)
        (row,) = read_captions(ppgn.Data(path), "train")
    assert row.phrase == " ".join(caption.split())


def test_edited_labels_are_not_model_labelled(tmp_path):
    rows, _ = make_results(tmp_path, [[[(1, 1, np.ones((3, 4), bool))], [], [], []]] * 2, False)
    ppgn.write(rows, tmp_path / "labels", "yolo")
    (tmp_path / "labels/1.txt").write_text("")
    ppgn.write(rows, tmp_path / "set.json", "coco-dataset")
    document = json.loads((tmp_path / "set.json").read_text())
    document["annotations"][1]["bbox"][0] += 3
    (tmp_path / "set.json").write_text(json.dumps(document))
    for name in ("labels", "set.json"):
        assert [row.model_labelled for row in ppgn.Data(str(tmp_path / name))] == [True, False]


def count_images_and_boxes(data):
    rows = list(data if isinstance(data, ppgn.Data) else ppgn.Data(str(data)))
    assert not [row.error for row in rows if row.error] and all(row.image.exists() for row in rows)
    return len({row.image for row in rows}), sum(len(row.boxes) for row in rows)


@needs_data
def test_real_voc_roboflow_and_labelme_directories():
    assert (
        count_images_and_boxes(DATA / "cells/train")
        == count_images_and_boxes(f"{DATA}/cells:train")
        == (30, 386)
    )
    assert count_images_and_boxes(DATA / "chess/train") == (30, 253)
    assert (
        count_images_and_boxes(ppgn.Data(str(DATA / "chess")).for_split("val"))
        == count_images_and_boxes(f"{DATA}/chess:valid")
        == (30, 299)
    )
    assert count_images_and_boxes(DATA / "formats/labelme") == (2, 5)
    bus, _ = ppgn.Data(str(DATA / "formats/labelme/polygons/2011_000025.json"))
    assert (
        0.6 < masks.get_area(masks.from_coco(bus.masks[0], (500, 375))) / bus.boxes[0].area < 0.95
    )
    assert "no problems" in ppgn_cli("data", "check", DATA / "cells/val").stdout


@pytest.mark.parametrize(
    ("images", "labels", "split_pattern"),
    [
        ("images/{}", "labels/{}", "images/{}"),
        ("{}/images", "{}/labels", "../{}/images"),
        ("{}", "{}", "{}"),
    ],
)
def test_yolo_layouts_separate_splits(images, labels, split_pattern, tmp_path):
    for split, line in (
        ("train", "1 0.5 0.5 0.25 0.5\n0 0.1 0.1 0.5 0.1 0.5 0.5"),
        ("valid", "0 .5 .5 1 1"),
    ):
        for directory in (images, labels):
            (tmp_path / directory.format(split)).mkdir(parents=True, exist_ok=True)
        for name in ("a", "unlabelled"):
            Image.new("RGB", SIZE).save(tmp_path / images.format(split) / f"{name}.JPG")
        (tmp_path / labels.format(split) / "a.txt").write_text(line)
    (tmp_path / "README.roboflow.txt").write_text("Exported")
    (tmp_path / "data.yaml").write_text(
        f"train: {split_pattern.format('train')}\nval: {split_pattern.format('valid')}\nnames: [cat, dog]"
    )
    for name in (tmp_path, tmp_path / "data.yaml", tmp_path / images.format("train")):
        dog, cat, *negatives = ppgn.Data(str(name)).for_split("train")
        assert {(row.image.stem, *row.boxes) for row in negatives} == {("unlabelled",)}
        assert (dog.phrase, dog.boxes, dog.image) == (
            "dog",
            [(24, 12, 40, 36)],
            tmp_path / images.format("train") / "a.JPG",
        )
        assert cat.boxes == [(6.4, 4.8, 32, 24)] and cat.masks
    assert count_images_and_boxes(f"{tmp_path}/data.yaml:val") == (2, 1)
    (tmp_path / labels.format("valid") / "a.txt").write_text("2 .5 .5 1 1")
    assert (
        "a.txt: " + f"{tmp_path}/data.yaml has no class 2"
        in ppgn_cli("data", "check", tmp_path, status=1).stdout
    )


def test_odvg_lines_and_grefcoco(tmp_path):
    first_box, second_box = [1, 2, 11, 12], [20, 20, 30, 40]
    lines = [
        {"filename": "a.jpg", "height": 48, "width": 64, "detection": {"instances": [{"bbox": box, "label": 0, "category": "cat"} for box in (first_box, second_box)]}},
        {"filename": "a.jpg", "height": 48, "width": 64, "grounding": {"caption": "two cats", "regions": [{"bbox": [first_box, second_box], "phrase": "two cats"}]}},
    ]  # fmt: skip
    cat, cats = ppgn.Data(str(write_rows(tmp_path / "odvg.jsonl", lines)))
    assert (
        cat.boxes == cats.boxes == [tuple(first_box), tuple(second_box)]
        and cat.is_class
        and not cats.is_class
    )

    (directory := tmp_path / "grefcoco").mkdir()
    refs = [
        {
            "ann_id": ids,
            "image_id": 9,
            "split": "val",
            "sentences": [{"sent": "cats", "sent_id": 0}],
        }
        for ids in ([-1], [1], [1, 2])
    ]
    annotations = [
        {"id": n, "bbox": ppgn.Box(*box).to_xywh()} for n, box in ((1, first_box), (2, second_box))
    ]
    (directory / "grefs(unc).json").write_text(json.dumps(refs))
    (directory / "instances.json").write_text(
        json.dumps({"images": [{"id": 9, "file_name": "a.jpg"}], "annotations": annotations})
    )
    none, single, both = ppgn.Data("grefcoco:val", root=tmp_path)
    assert (none.boxes, single.boxes, both.boxes, both.members) == (
        [],
        [tuple(first_box)],
        [(1, 2, 30, 40)],
        cat.boxes,
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("annotations.xml", "<?xml version='1.0'?><annotations><image/></annotations>", "CVAT"),
        (
            "_annotations.createml.json",
            '[{"image": "a.jpg", "annotations": [{"coordinates": {}}]}]',
            "CreateML",
        ),
        (
            "export.json",
            '[{"annotations": [{"result": [{"from_name": "label"}]}]}]',
            "Label Studio",
        ),
        (
            "a.txt",
            "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59",
            "KITTI",
        ),
        ("cats.tfrecord", "x", "TFRecord"),
    ],
)
def test_error_names_the_unsupported_format(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    for data in (tmp_path, tmp_path / name):
        assert cause in ppgn_cli("data", "check", data, status=1).stderr


@pytest.mark.downloads
def test_classes_from_a_file_keep_their_names_and_order(photos, tmp_path):
    (tmp_path / "classes.txt").write_text("Classes:\n\nzebra\n- vessel: a coffee cup\n")
    output = tmp_path / "set.json"
    ppgn_cli("locate", photos / "coffee.jpg", photos / "cat.jpg", "--classes", tmp_path / "classes.txt", "--all", *FAST, "--format", "coco-dataset", "-o", output)  # fmt: skip
    coco_api = COCO(output)
    assert [category["name"] for category in coco_api.cats.values()] == ["zebra", "vessel"]
    assert len(coco_api.imgs) == 2
    assert {(ann["image_id"], ann["category_id"]) for ann in coco_api.anns.values()} == {(1, 2)}


@pytest.mark.downloads
def test_fine_tuning_learns_similar_class_names_and_preserves_other_predictions(
    photos, tmp_path, monkeypatch
):
    monkeypatch.setattr("ppgn.training.class_head._DEFAULT_STEPS", 150)  # two colours need no more
    rng, colours = np.random.default_rng(0), {"dax-wug": "red", "fep-wug": "blue"}
    for split, count in (("train", 4), ("val", 2)):
        (directory := tmp_path / "set" / split).mkdir(parents=True)
        for i in range(count):
            image, shapes = Image.new("RGB", (400, 300), "ivory"), []
            for position, name in enumerate(rng.permutation([*colours] * 2)):
                x, y = 20 + 95 * position, int(rng.integers(20, 200))
                ImageDraw.Draw(image).ellipse((x, y, x + 70, y + 70), colours[name], "black", 3)
                shapes.append(
                    {"label": name, "shape_type": "rectangle", "points": [[x + 70, y], [x, y + 70]]}
                )
            image.save(directory / f"{i}.png")
            (directory / f"{i}.json").write_text(
                json.dumps({"shapes": shapes, "imagePath": f"{i}.png"})
            )
    report = ppgn.train(tmp_path / "set", tmp_path / "model", start="fast", val=tmp_path / "set")
    assert report.classes.before < 70 and report.classes.after > 95
    assert "2 val images" in report.summary()

    tuned, image_path = ppgn.load(tmp_path / "model"), directory / "1.png"
    left, right = [[*shape["points"][1][:1], shape["points"][0][1], shape["points"][0][0], shape["points"][1][1]] for shape in shapes if shape["label"] == "fep-wug"]  # fmt: skip
    assert sorted(tuned.classes) == ["dax wug", "fep wug"]
    assert len(tuned.locate_all(image_path, "fep-wug", 0.5)) == 2
    assert iou(tuned.locate(image_path, "the fep wug on the left").box, left) > 0.7
    assert iou(tuned.locate(image_path, "the fep wug on the right").box, right) > 0.7
    query = photos / "cats.jpg", "left cat"
    assert tuned.locate(*query) == ppgn.load("fast").locate(*query)


def test_unreviewed_labels_are_not_used_as_negatives(photos, tmp_path):
    from ppgn.training.class_head import make_class_examples, split_class_rows
    from ppgn.training.examples import group_by_image

    matches = {"cat": [{"box": [9, 9, 99, 99], "score": 1}], "dog": []}
    for name in "ab":
        shutil.copy(photos / "cat.jpg", tmp_path / f"{name}.jpg")
    rows = [
        {"image": str(tmp_path / f"{name}.jpg"), "phrase": phrase, "matches": boxes}
        for name in "ab"
        for phrase, boxes in matches.items()
    ]
    ppgn.write(rows, tmp_path / "labels", "yolo")
    (tmp_path / "labels/b.txt").write_text("1 .5 .5 .2 .2")
    class_rows, phrase_rows = split_class_rows(list(ppgn.Data(str(tmp_path / "labels"))))
    (corrected,) = make_class_examples(group_by_image(class_rows, "none"), ["dog"])
    assert corrected.image.path.name == "b.jpg" and corrected.complete.all() and not phrase_rows

    labels = write_rows(
        tmp_path / "rows.jsonl",
        [{"image": "a.jpg", "phrase": "cat", "box": None, "model_labelled": True}],
    )
    stderr = ppgn_cli("train", labels, "--from", "fast", "-o", tmp_path / "model", status=1).stderr
    assert "left out 1 rows that ppgn labelled" in stderr
