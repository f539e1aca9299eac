"""Speed and memory, from JPEG file to final box, against the baselines in the same run: `make bench`.

Every image is distinct and every grounder new, so no feature or phrase is cached beforehand.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import interfaces
import overhead
import torch
from comparison import (
    find_fastest_baseline,
    get_stock_baseline,
    print_comparison,
    print_row,
    time_workload,
)
from workload import (
    Workload,
    make_synthetic_rows,
    read_rows,
    run_process,
    time_call,
    time_median,
)

import aoanet
import ppgn
from aoanet.config import PRESETS as CAPTIONERS
from aoanet.evaluation import CaptionedImage
from aoanet.network import AoANet
from aoanet.training.batches import CaptionBatches
from aoanet.training.objectives import CrossEntropy, SelfCritical
from ppgn import models
from ppgn.presets import PRESETS
from ppgn.training.batches import GroundingBatches
from ppgn.training.examples import group_by_image
from ppgn.training.objective import Objective
from refcore.backbones.base import WeightsSource
from refcore.data.rows import make_row
from refcore.data.text import normalize_phrase
from refcore.images.decoding import decode_image
from refcore.runtime.devices import choose_precision
from refcore.runtime.memory import configure_malloc
from refcore.training.cache import CachedImageEncoder, TensorCache
from refcore.training.loop import fit
from refcore.training.runs import start_run

MODELS = ("default", "fast")


def benchmark_python(workload: Workload) -> None:
    """`predict` on the whole workload, one call at a time, and a further phrase."""
    by_image = workload.group_phrases()
    locate = get_stock_baseline(workload).locate
    stock = time_workload(workload, lambda cases: [locate(*case) for case in cases.items()])
    can_tune = workload.device == "cpu" and not workload.random_weights
    tuned = find_fastest_baseline(workload)[0] if can_tune else None
    for model in (*MODELS, "accurate"):
        grounder = workload.load(model)

        def predict(cases, grounder=grounder):
            rows = [
                {"image": image, "phrase": phrase} for image in cases for phrase in cases[image]
            ]
            return [[result["prediction"]["box"] for result in grounder.predict(rows)]]

        measurement = time_workload(workload, predict)
        for name, baseline in (("stock", stock), ("tuned", tuned))[: 1 + bool(tuned)]:
            label = f"`{model}`, `predict`, for each image, against the {name} peer"
            print_row(label, measurement, baseline, baseline.seconds / measurement.seconds)
    single_cases = [(image, phrases[:1]) for image, phrases in list(by_image.items())[:16]]
    baseline_seconds = time_median(locate, single_cases[:8])
    for model in (*MODELS, "accurate"):
        seconds = time_median(workload.load(model).locate, single_cases)
        print_comparison(f"`{model}`, `locate`, one JPEG and one phrase", seconds, baseline_seconds)
    grounder, times = workload.load("default"), []
    for image, phrases in by_image.items():
        scene = grounder.encode(image)
        times += [time_call(grounder.locate, scene, phrase) for phrase in phrases]
    print_comparison(
        "`default`, a further phrase on an encoded image", statistics.median(times), stock.seconds
    )


def benchmark_descriptions(workload: Workload) -> None:
    """Without the plain names, each of which has its image encoded again at high resolution."""
    parsed = workload.load("default").predictor.parser.parse(
        [normalize_phrase(row["phrase"]) for row in workload.rows]
    )
    rows = [row for row, phrase in zip(workload.rows, parsed, strict=True) if not phrase.is_name]
    baseline = find_fastest_baseline(workload)[0]
    for model in MODELS:
        seconds = time_call(list, workload.load(model).predict(rows))
        label = f"`{model}`, `predict` without plain names, against the tuned peer"
        print_comparison(label, seconds / len({row["image"] for row in rows}), baseline.seconds)


def benchmark_captions(workload: Workload) -> None:
    """A caption from its JPEG file, against the image encoder alone on decoded pixels."""
    captioner = aoanet.load(device=workload.device)
    images = [(path,) for path in workload.group_phrases()]
    encoder = captioner.config.image.build(WeightsSource("published")).to(workload.device)
    encoder.set_precision(captioner.precision)
    captioner.caption(workload.rows[-1]["image"])

    @torch.inference_mode()
    def encode(pixels):
        encoder(pixels[None].to(workload.device)).summary.cpu()

    pixels = [(decode_image(path, captioner.config.image.size).pixels,) for (path,) in images[:40]]
    encoder_seconds, paths = time_median(encode, pixels), [path for (path,) in images[40:]]
    for label, seconds in (
        ("one JPEG", time_median(captioner.caption, images[:40])),
        ("for each of many", time_call(list, captioner.stream(iter(paths))) / len(paths)),
    ):
        result = f"{seconds * 1000:,.0f} ms, {seconds / encoder_seconds:.2f}× its encoder's time"
        print_row(f"a caption, {label}", result)


def benchmark_large(workload: Workload) -> None:
    """12-megapixel JPEGs. The cost depends on the content, so each has its image's own phrase."""
    rows = workload.make_distinct_rows("large", 12, 1, (4000, 3000))
    for row, phrases in zip(rows, workload.group_phrases().values(), strict=False):
        row["phrase"] = phrases[0]
    cases = [(row["image"], [row["phrase"]]) for row in rows]
    baseline = time_median(get_stock_baseline(workload).locate, cases[:5])
    grounder = workload.load("default")
    for label, function, arguments in (
        ("`locate`", grounder.locate, cases),
        ('`locate_all` of "person"', grounder.locate_all, [(case[0], "person") for case in cases]),
        (
            "`locate` of an absent name",
            grounder.locate,
            [(case[0], "walrus") for case in cases[:3]],
        ),
    ):
        times = [time_call(function, *case) for case in arguments]
        for name, statistic in (("median", statistics.median), ("mean", statistics.fmean)):
            print_comparison(f"{label} on a 12-megapixel JPEG, {name}", statistic(times), baseline)


def benchmark_commands(workload: Workload) -> None:
    """Whole processes, start-up included."""
    image, phrase = workload.rows[0]["image"], workload.rows[0]["phrase"]
    environment = os.environ | {
        "BASELINE_DEVICE": workload.device,
        "BASELINE_RANDOM_WEIGHTS": "1" * workload.random_weights,
    }
    commands = (
        [sys.executable, Path(__file__).with_name("baseline.py"), image, phrase],
        workload.make_command("locate", image, phrase),
    )
    baseline, measurement = (
        min((run_process(command, env=environment) for _ in range(2)), key=lambda run: run.seconds)
        for command in commands
    )
    print_row(
        "`ppgn locate`",
        f"{measurement.seconds:.1f} s, {measurement.megabytes:,.0f} MB",
        f"{baseline.seconds:.1f} s, {baseline.megabytes:,.0f} MB",
        baseline.seconds / measurement.seconds,
    )

    images = list(workload.group_phrases().items())[:20]
    rows = workload.write_rows(
        "commands.jsonl", [row for row in workload.rows if row["image"] in dict(images)]
    )
    baseline_seconds = baseline.seconds + sum(
        time_call(get_stock_baseline(workload).locate, *case) for case in images[1:]
    )
    proposals = workload.directory / "proposals.jsonl"
    for arguments in (
        ("predict", rows),
        ("generate", rows, "-o", proposals),
        ("rank", proposals),
        ("benchmark", rows),
    ):
        cost = run_process(workload.make_command(*arguments))
        print_row(
            f"`ppgn {arguments[0]}`, 20 images",
            f"{cost.seconds:.1f} s",
            f"{baseline_seconds:.1f} s",
            baseline_seconds / cost.seconds,
        )


def benchmark_scaling(workload: Workload) -> None:
    """Ten times the rows."""
    rows = workload.make_distinct_rows("scaling", 600, 7)
    for count in (len(rows) // 10, len(rows)):
        path = workload.write_rows("scaling.jsonl", rows[:count])
        output = workload.directory / f"{count}.jsonl"
        cost = run_process(workload.make_command("predict", path, "--model", "fast", "-o", output))
        print_row(
            f"`ppgn predict --model fast`, {count:,} rows on {count // 7} images",
            f"{cost.seconds:.1f} s, {cost.megabytes:,.0f} MB",
        )


def benchmark_agreement(workload: Workload) -> None:
    """Four threads on one grounder, against plain float32 on the CPU with the same weights."""
    image_count = 500 if workload.device != "cpu" else 60
    rows, outputs = workload.make_distinct_rows("agreement", image_count, 2), []
    for options in ({}, {"device": "cpu", "precision": "float32"}):
        torch.manual_seed(0)
        grounder = workload.load("fast", **options)

        def predict(batch, grounder=grounder):
            boxes = [ppgn.Box(*result["prediction"]["box"]) for result in grounder.predict(batch)]
            scenes = grounder.predictor.pipeline.encode([row["image"] for row in batch[::2]])
            return boxes, torch.cat([scene.features.maps[0].cpu() for scene in scenes])

        with ThreadPoolExecutor(1 if options else 4) as pool:
            batches = itertools.batched(rows, len(rows) // 4)
            boxes, maps = zip(*pool.map(predict, batches), strict=True)
        outputs.append((sum(boxes, []), torch.cat(maps)))
    (fast, fast_maps), (reference, reference_maps) = outputs
    agreement = statistics.mean(a.iou(b) >= 0.7 for a, b in zip(fast, reference, strict=True))
    min_cosine = torch.cosine_similarity(fast_maps, reference_maps, -1).mean((1, 2)).min().item()
    print_row(
        f"agreement with float32 on the CPU, {len(reference_maps)} JPEGs",
        f"{agreement:.0%} of boxes; the worst image's features' cosine {min_cosine:.4f}",
    )
    min_agreement = 0.6 if workload.random_weights else 0.8  # random heads have near ties
    if min_cosine < 0.97 or agreement < min_agreement:
        sys.exit("the fast path disagrees with float32")


class StepTimer(torch.nn.Module):
    """Records the start time of each training step."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective, self.starts = objective, []

    def forward(self, batch):
        self.starts.append(time.perf_counter())
        return self.objective(batch)


def time_step(
    workload: Workload, objective, weights, batches, settings, warmup_steps: int, steps: int
) -> float:
    """Seconds per step of `fit`."""
    timer = StepTimer(objective)
    settings = settings.with_changes(
        {"min_steps": warmup_steps + steps + 1, "epochs": 0, "validations": 0}
    )
    with start_run(workload.directory / "run", [], False, True, workload.device) as run:
        run.begin(settings, 0, [])
        fit("timed", timer, weights, batches, settings, run)
    return (timer.starts[-1] - timer.starts[warmup_steps]) / steps


def benchmark_stage(
    workload: Workload, preset: str, stage: str, warmup_steps: int, steps: int
) -> None:
    overrides = {"data.phrases_per_step": 4} if workload.device == "cpu" else {}
    network = models.create_random_network(preset, overrides).to(workload.device)
    config = network.config
    if network.phrase_encoder.frozen:
        network.phrase_encoder.set_precision(
            choose_precision(None, torch.device(workload.device), False)
        )
    images = group_by_image(
        [make_row(row, "", Path()) for row in workload.rows], config.image.padding
    )
    seconds = time_step(
        workload,
        Objective(network, [stage], stage == "ranker", None),
        models.get_stored_weights(network),
        GroundingBatches(images, config, None, None),
        config.ranker_train if stage == "ranker" else config.train,
        warmup_steps,
        steps,
    )
    print_row(
        f"training `{preset}`'s {stage}", f"{config.data.phrases_per_step / seconds:,.1f} phrases/s"
    )


def benchmark_training(workload: Workload) -> None:
    """Stage 1 of `ppgn-paper` at full size, from JPEG files."""
    step_counts = (1, 2) if workload.device == "cpu" else (20, 200)
    benchmark_stage(workload, "ppgn-paper", "proposer", *step_counts)


def benchmark_papers(workload: Workload) -> None:
    """A few steps of each stage of each paper preset, from random weights."""
    for name, config in PRESETS.items():
        for stage in ("proposer", "ranker")[: 1 + bool(config.ranker)] if "paper" in name else ():
            benchmark_stage(workload, name, stage, 1, 2)
    lexicon = {"words": ["a", "dog"], "endings": ["dog"], "facts": [("dog", "", "")]}
    config = CAPTIONERS["aoanet-paper"].with_changes({"lexicon": lexicon})
    network = AoANet(config).to(workload.device)
    encoder = config.image.build(WeightsSource("random")).to(workload.device)
    features = CachedImageEncoder(encoder, config.image, TensorCache(workload.directory / "cache"))
    images = [
        CaptionedImage(Path(path), 0, [], [["a", "dog"]])
        for path in list(workload.group_phrases())[:10]
    ]
    batches = CaptionBatches(images, [[0]] * 10, 1, network.vocabulary, features, config.data, 0)
    for objective in (
        CrossEntropy(network, config.data),
        SelfCritical(network, config.data, images),
    ):
        seconds = time_step(workload, objective, network.state_dict(), batches, config.train, 1, 2)
        print_row(
            f"training `aoanet-paper`, {type(objective).__name__}", f"{10 / seconds:,.1f} images/s"
        )


def describe_cpu() -> str:
    capabilities = torch.cpu.get_capabilities()
    features = [
        name
        for name in ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_int8")
        if capabilities.get(name)
    ]
    return f"{torch.get_num_threads()} cores of {capabilities['cpu_name']} ({', '.join(features)})"


PARTS = {
    function.__name__.removeprefix("benchmark_"): function
    for function in (
        benchmark_python,
        benchmark_descriptions,
        interfaces.benchmark_classes,
        interfaces.benchmark_masks,
        interfaces.benchmark_videos,
        interfaces.benchmark_http,
        interfaces.benchmark_indexing,
        benchmark_captions,
        benchmark_large,
        benchmark_commands,
        benchmark_scaling,
        benchmark_agreement,
        overhead.benchmark_counts,
        overhead.benchmark_latency,
        overhead.benchmark_throughput,
        benchmark_training,
        benchmark_papers,
    )
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--data", type=Path, envvar="DATA", default="../shared/data")
@click.option("--device", default="cuda" if torch.cuda.is_available() else "cpu")
@click.option("--random-weights", is_flag=True, help="For a machine that cannot reach the hub.")
@click.option("--compile", "compiles", is_flag=True, help="Load ppgn with `compile=True`.")
@click.option("--images", "image_count", type=int, help="Use only the first images, on a slow CPU.")
def main(parts, data, device, random_weights, compiles, image_count):
    configure_malloc()  # for both sides
    with tempfile.TemporaryDirectory() as temporary:
        directory, path = Path(temporary), data / "refcoco" / "refcoco_val.jsonl"
        rows, source = (
            (read_rows(path), path.name)
            if path.exists()
            else (make_synthetic_rows(directory), "generated rows")
        )
        images = list(dict.fromkeys(row["image"] for row in rows))[:image_count]
        rows = [row for row in rows if row["image"] in images]
        calibration_path = data / "refcoco" / "train.jsonl"
        calibration_rows = read_rows(calibration_path) if calibration_path.exists() else None
        workload = Workload(device, random_weights, directory, rows, calibration_rows, compiles)
        hardware = torch.cuda.get_device_name(device) if device != "cpu" else describe_cpu()
        print(
            f"{hardware}, torch {torch.__version__}, {source}{', random weights' * random_weights}\n"
        )
        print("| | ppgn | peer | ratio |\n|---|---|---|---|")
        skipped = {"papers", "latency", "throughput"} if device == "cpu" else {"papers"}
        skipped |= (
            {"classes", "counts", "descriptions"} if device != "cpu" else set()
        )  # the tuned baselines need a CPU
        skipped |= {"captions", "classes", "descriptions", "masks"} if random_weights else set()
        for name in parts or [name for name in PARTS if name not in skipped]:
            PARTS[name](workload)


if __name__ == "__main__":
    main()
