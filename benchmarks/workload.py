"""The inputs of the benchmark, and its timers."""

import json
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import skimage.data
from PIL import Image

import ppgn
from ppgn.training.rehearsal_phrases import list_common_expressions


@dataclass(frozen=True, eq=False)
class Workload:
    device: str
    random_weights: bool
    directory: Path
    rows: list[dict]  # about seven phrases per image
    calibration_rows: list[dict] | None = None  # on other images, to quantize the baseline
    compiles: bool = False

    def load(self, model: str, **options) -> ppgn.Grounder:
        """A new grounder, warmed up on an image and a phrase that are never timed."""
        defaults = {
            "device": self.device,
            "random_weights": self.random_weights,
            "compile": self.compiles,
        }
        if self.random_weights:  # a random detector's boxes are all small, which triggers tiles
            defaults["settings"] = {"reasoner.closer_look": False}
        grounder = ppgn.load(model, **defaults | options)
        grounder.locate(skimage.data.rocket(), "zzz")
        return grounder

    def make_command(self, *arguments) -> list[str]:
        extra = ["--random-weights"] if self.random_weights else []
        arguments = *arguments, "--device", self.device, *extra
        return [sys.executable, "-m", "ppgn_cli", *map(str, arguments)]

    def group_phrases(self) -> dict[str, list[str]]:
        phrases = defaultdict(list)
        for row in self.rows:
            phrases[row["image"]].append(row["phrase"])
        return phrases

    def write_rows(self, name: str, rows: list[dict]) -> Path:
        path = self.directory / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def make_distinct_rows(
        self, name: str, image_count: int, phrase_count: int, size: tuple[int, int] | None = None
    ) -> list[dict]:
        """Rows with distinct phrases, on distinct crops of the workload's images."""
        rng, sources, rows = random.Random(name), list(self.group_phrases()), []
        words = [word for row in self.rows for word in row["phrase"].split()]
        for index in range(image_count):
            path = self.directory / f"{name}-{index}.jpg"
            with Image.open(sources[index % len(sources)]) as image:
                window = (
                    rng.uniform(0, 20),
                    rng.uniform(0, 20),
                    image.width - rng.uniform(0, 20),
                    image.height - rng.uniform(0, 20),
                )
                image.resize(size or image.size, Image.Resampling.BILINEAR, window).save(
                    path, quality=90
                )
            for _ in range(phrase_count):
                phrase = " ".join(rng.choices(words, k=rng.randint(2, 5)))
                rows.append({"image": str(path), "phrase": phrase, "box": [40, 40, 140, 160]})
        return rows


def read_rows(path: Path) -> list[dict]:
    return [row.fields | {"image": str(row.image)} for row in ppgn.Data(str(path))]


def make_synthetic_rows(directory: Path) -> list[dict]:
    """For a machine without the data: rotations of scikit-image's samples, with common phrases."""
    rng, phrases, rows = random.Random(0), list_common_expressions(), []
    images = [
        Image.fromarray(pixels)
        for pixels in (skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea())
    ]
    for index in range(106):
        path = directory / f"view-{index}.jpg"
        images[index % 3].rotate(rng.uniform(-20, 20)).resize((640, 480)).save(path, quality=90)
        rows += [
            {"image": str(path), "phrase": phrase, "box": [40, 40, 300, 280]}
            for phrase in rng.sample(phrases, 7)
        ]
    return rows


def consume_results(results) -> None:
    for result in results:
        assert "error" not in result, result


def time_call(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_median(function, cases) -> float:
    return statistics.median(time_call(function, *case) for case in cases)


@dataclass(frozen=True)
class ProcessCost:
    seconds: float
    megabytes: float  # peak resident memory
    log: dict[str, float]  # each line of stderr, with the seconds from the start


def run_process(command: list, **options) -> ProcessCost:
    start, peak = time.perf_counter(), 0
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    process = psutil.Popen(list(map(str, command)), **streams, **options)
    with ThreadPoolExecutor(1) as pool:
        log = pool.submit(lambda: {line: time.perf_counter() - start for line in process.stderr})
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        sys.exit("".join(log.result()))
    return ProcessCost(time.perf_counter() - start, peak / 1e6, log.result())
