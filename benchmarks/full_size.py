"""Start-up, memory and cache size of `ppgn train` at the size of the three RefCOCO data sets.

python benchmarks/full_size.py DIRECTORY

The data is generated and the detector is small and random, so that a CPU finishes in minutes. Its
text embeddings have the real width, since their table grows with the data.
"""

import json
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from workload import run_process

from ppgn.detectors.owl_config import OwlConfig
from ppgn.training.rehearsal_phrases import list_common_expressions, list_common_names
from refcore.backbones.base import WeightsSource

IMAGE_COUNT, OBJECT_COUNT = 17_000, 9  # the latter for each image
PHRASE_COUNTS = {"refcoco/refs(unc).p": 7, "refcoco+/refs(unc).p": 7, "refcocog/refs(umd).p": 5}
CATEGORIES = "person dog cat car chair cup bottle bowl horse bus".split()
SETTINGS = {"image.size": 160, "data.cache_gigabytes": 0.5} | {
    f"{section}.max_steps": 100 for section in ("train", "parser_train", "reasoner_train")
}


def write_data_sets(root: Path) -> None:
    rng, pixels = random.Random(0), np.random.default_rng(0)
    (directory := root / "images/mscoco/images/train2014").mkdir(parents=True)
    images, annotations = [], []
    for index in range(IMAGE_COUNT):
        images.append({"id": index, "file_name": f"COCO_train2014_{index:012}.jpg"})
        image = Image.fromarray(pixels.integers(256, size=(4, 4, 3), dtype=np.uint8))
        image.resize((96, 96)).save(directory / images[-1]["file_name"])
        for _ in range(OBJECT_COUNT):
            bbox = [rng.uniform(0, 56), rng.uniform(0, 56), rng.uniform(8, 40), rng.uniform(8, 40)]
            ids = {"id": len(annotations), "image_id": index, "category_id": rng.randrange(8)}
            annotations.append(ids | {"bbox": bbox})
    categories = [{"id": index, "name": name} for index, name in enumerate(CATEGORIES)]
    instances = json.dumps({"images": images, "annotations": annotations, "categories": categories})
    expressions, names = list_common_expressions(), list_common_names()
    for name, count in PHRASE_COUNTS.items():
        refs = [
            {
                "split": "train",
                "image_id": item["image_id"],
                "ann_id": item["id"],
                "sentences": [
                    {
                        "sent": f"{rng.choice(expressions)} {rng.choice(names)}",
                        "sent_id": item["id"],
                    }
                ],
            }
            for item in annotations
            if item["id"] % OBJECT_COUNT < count
        ]
        (root / name).parent.mkdir()
        (root / name).write_bytes(pickle.dumps(refs))
        (root / name).with_name("instances.json").write_text(instances)


def write_detector(directory: Path) -> None:
    def make_layers(width: int, count: int) -> dict:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width}
        return sizes | {"num_attention_heads": width // 64, "num_hidden_layers": count}

    vision = make_layers(768, 1) | {"image_size": 224}
    config = transformers.OwlViTConfig(
        text_config=make_layers(512, 1), vision_config=vision, initializer_factor=0.1
    )
    transformers.OwlViTForObjectDetection(config).save_pretrained(directory)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(
            WeightsSource("published").get_file(*OwlConfig().pretrained_files, name), directory
        )


def main(root: Path) -> None:
    if not root.exists():
        write_data_sets(root)
        write_detector(root / "detector")
    command = [
        sys.executable,
        "-m",
        "ppgn_cli",
        "train",
        "refcoco:train",
        "refcoco+:train",
        "refcocog:umd:train",
    ]
    command += ["--data-root", root, "--preset", "default", "--skip-bad-rows", "--overwrite"]
    for key, value in ({"detector": root / "detector"} | SETTINGS).items():
        command += ["--set", f"{key}={value}"]
    cost = run_process(
        [*command, "-o", root / "model"], env=os.environ | {"PPGN_CACHE": str(root / "cache")}
    )
    for line, seconds in cost.log.items():
        print(f"{seconds:6,.0f} s  {line}", end="")
    cache_size = sum(path.stat().st_size for path in (root / "cache/features").iterdir())
    print(
        f"{IMAGE_COUNT * sum(PHRASE_COUNTS.values()):,} phrases on {IMAGE_COUNT:,} images: {cost.seconds:,.0f} s, {cost.megabytes:,.0f} MB of memory, {cache_size / 1e6:,.0f} MB of cache"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
