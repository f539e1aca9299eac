"""Search quality and scalability.

python benchmarks/search.py quality DATA OUT [KIND...]    average precision of the first ten hits, and their time
python benchmarks/search.py scale INDEX [COUNT]    time, memory and recall; with COUNT, on synthetic entries
"""

import itertools
import random
import resource
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import ppgn
from ppgn.modeling.colours import COLOURS
from ppgn.search.query import SearchQuery
from ppgn.search.regions import decode_regions, make_region_dtype
from refcore.runtime.memory import configure_malloc

MIN_RELATION_IMAGES, MIN_COLOUR_IMAGES = 8, 3  # positive images per phrase
TOP = 20
NAMES = "dog, bicycle, umbrella, pizza, surfboard, helmet, animal, guitar".split(", ")
DESCRIPTIONS = "a red car, a dog on a beach, a man in a blue shirt".split(", ")
ABSENT = "walrus, octopus, rhinoceros, gorilla, harp, lobster, a purple elephant, a giraffe on a sofa".split(", ")  # fmt: skip


def load_ground_truth(data: Path) -> dict[str, tuple[list[Path], dict[str, set[Path]]]]:
    """For each phrase type: all its images, and the positive images by phrase."""
    rows = list(ppgn.Data(str(data / "coco/instances_val.json")))
    entities = list(ppgn.Data(str(data / "flickr8k/entities_val.jsonl")))
    names, relations, colours = (defaultdict(set) for _ in range(3))
    for image, group in itertools.groupby(rows, lambda row: row.image):
        labelled = [row for row in group if row.boxes]
        for row in labelled:
            names[row.phrase].add(image)
        for first, second in itertools.combinations(
            sorted(labelled, key=lambda row: row.phrase), 2
        ):
            if any(a.iou(b) > 0 for a in first.boxes for b in second.boxes):
                relations[f"{first.phrase} next to a {second.phrase}"].add(image)
    for row in entities:
        words = row.phrase.split()
        if len(words) == 2 and words[0] in COLOURS:
            colours[row.phrase].add(row.image)

    def filter_frequent(by_phrase, min_count):
        return {phrase: paths for phrase, paths in by_phrase.items() if len(paths) >= min_count}

    coco, flickr = (sorted({row.image for row in split}) for split in (rows, entities))
    return {
        "names": (coco, names),
        "relations": (coco, filter_frequent(relations, MIN_RELATION_IMAGES)),
        "colours": (flickr, filter_frequent(colours, MIN_COLOUR_IMAGES)),
    }


def compute_average_precision(hits: list[Path], positives: set[Path]) -> float:
    """Of the first ten. A missing hit counts as a wrong one."""
    ranks = [rank for rank, path in enumerate(hits[:10], 1) if path in positives]
    return sum(count / rank for count, rank in enumerate(ranks, 1)) / min(10, len(positives))


def measure_quality(data: str, output: str, *kinds: str) -> None:
    grounder = ppgn.load()
    for kind, (images, by_phrase) in load_ground_truth(Path(data).resolve()).items():
        if kinds and kind not in kinds:
            continue
        index = ppgn.Index(Path(output) / images[0].parent.parent.name, grounder)
        index.add(images)
        index.search("tabby", 1, 0)  # loads SigLIP
        precisions, seconds = [], []
        for phrase, positives in by_phrase.items():
            start = time.perf_counter()
            hits = [Path(row["image"]) for row in index.search(phrase, 10)]
            seconds.append(time.perf_counter() - start)
            precisions.append(compute_average_precision(hits, positives))
        print(
            f"{len(by_phrase)} {kind} on {len(images)} images: AP@10 {100 * statistics.fmean(precisions):.1f}; median {statistics.median(seconds):.1f} s, {statistics.fmean(s < 2 for s in seconds):.0%} under 2 s, maximum {max(seconds):.1f} s",
            flush=True,
        )


def make_synthetic_index(index: ppgn.Index, count: int) -> ppgn.Index:
    """Each synthetic entry has half the regions of each of two real images."""
    synthetic = ppgn.Index(f"{index.store.directory}-{count}", index.grounder)
    rng = random.Random(0)
    synthetic.store.create(index.store.read_metadata())
    ids = np.concatenate([block.ids for block in index.neighbours.refresh()]).tolist()
    for start in range(len(synthetic), count, 500):
        batch = []
        for i in range(start, min(start + 500, count)):
            first, second = (index.store.read_images([key])[0] for key in rng.sample(ids, 2))
            halves = (
                np.frombuffer(first.regions, make_region_dtype(512))[::2],
                np.frombuffer(second.regions, make_region_dtype(512))[1::2],
            )
            features = decode_regions([b"".join(half.tobytes() for half in halves)], 0)
            features.patch_embeddings[..., -1] += rng.gauss(0, 0.1)
            link = synthetic.store.directory / f"{i // 1000}" / f"{i}{first.path.suffix}"
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(first.path)
            encoded = index._quantizer.encode_image(features, index._vocabulary)
            batch.append((link, first.stat, first.size, encoded))
        synthetic.store.insert_images(batch)
    return synthetic


def measure_scaling(directory: str, count: str = "") -> None:
    index = ppgn.Index(directory)
    index = make_synthetic_index(index, int(count)) if count else index
    index.search("tabby", 1)
    print(
        f"{len(index):,} photos, {index.store.file.stat().st_size / len(index) / 1000:.1f} KB each"
    )
    for phrases in (NAMES, DESCRIPTIONS * (not count)):
        for phrase in phrases:
            start = time.perf_counter()
            times = [time.perf_counter() - start for _ in index.stream(phrase, TOP)]
            print(
                f"{phrase}: {len(times)} hits, the first after {times[0]:.2f} s and the last after {times[-1]:.2f} s",
                flush=True,
            )
    print(f"at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:,.0f} MB")
    if not count:
        print("absent:", {phrase: len(index.search(phrase, TOP)) for phrase in ABSENT}, flush=True)

    # Exact search runs stage 1 on every image's regions. Stage 2 is unchanged.
    ids = np.concatenate([block.ids for block in index.neighbours.refresh()]).tolist()
    recalls = {}
    for phrase in NAMES[:2] if count else NAMES + DESCRIPTIONS:
        query, exact = SearchQuery(index.grounder.predictor, phrase), []
        for batch in itertools.batched(ids, 2048):
            exact += query.propose(index.store.read_images(batch))
            exact = sorted(exact, key=lambda candidate: -candidate.score)[:TOP]
        expected = {
            candidate.image.path
            for candidate in exact
            if candidate.score >= index.grounder.config.calibration.match_threshold
        }
        actual = {candidate.image.path for candidate in index.propose(query, TOP)}
        recalls[phrase] = len(expected & actual) / len(expected)
    print(f"{statistics.fmean(recalls.values()):.1%} of exact search's best {TOP}: {recalls}")


if __name__ == "__main__":
    configure_malloc()
    with torch.no_grad():
        {"quality": measure_quality, "scale": measure_scaling}[sys.argv[1]](*sys.argv[2:])
