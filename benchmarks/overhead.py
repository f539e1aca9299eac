"""The parts of `make bench` that show what stands between the networks and a GPU's limit."""

import functools
import itertools
import statistics
from unittest import mock

import torch
from comparison import get_stock_baseline, print_comparison, print_row
from torch.utils._python_dispatch import TorchDispatchMode
from workload import Workload, consume_results, time_call, time_median

from ppgn.detectors.owl_text import TREE_TOKENS
from ppgn.inference import parsing, runner
from ppgn.modeling.taxonomy import read_taxonomy
from refcore import tensors
from refcore.data.text import normalize_phrase
from refcore.pipeline.image_pipeline import GPU_BATCH_LIMITS

DESCRIPTION = "man in a blue shirt on the left"


class OperatorCounter(TorchDispatchMode):
    """Views aside."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += not operator.is_view
        return operator(*arguments, **(options or {}))


def cache_by_shape(function):
    """A stub of a network, which repeats its first output for each input shape."""
    outputs = {}

    def call(*arguments):
        key = tuple(getattr(x, "shape", x) for x in torch.utils._pytree.tree_leaves(arguments))
        if key not in outputs:
            outputs[key] = function(*arguments)
        return outputs[key]

    return call


def benchmark_counts(workload: Workload) -> None:
    """What a CPU can show of the GPU path."""
    grounder = workload.load(
        "default", precision="float32", settings={"reasoner.closer_look": False}
    )
    predictor, path = grounder.predictor, workload.rows[0]["image"]
    with OperatorCounter() as counter:
        grounder.locate(path, DESCRIPTION)
    print_row("operators in one float32 `locate`", f"{counter.count:,}")

    for part in (predictor.pipeline, predictor.parser, predictor.runner.sampler):
        part.limits = GPU_BATCH_LIMITS
    scene, encoder = grounder.encode(path), predictor.network.phrase_encoder
    vectors = torch.nn.functional.normalize(torch.randn(1, TREE_TOKENS, encoder.width), dim=-1)
    encoder.run_transformer = lambda tokens, parents: vectors[:, : tokens.shape[1]]
    predictor.runner.wrap = functools.cache(cache_by_shape)

    def make_rows(name, image_count):
        phrases = [row["phrase"] for row in workload.make_distinct_rows(name, 1, 8 * image_count)]
        scenes = [type(scene)(**vars(scene) | {"cache": {}}) for _ in range(image_count)]
        return [{"image": scenes[i // 8], "phrase": text} for i, text in enumerate(phrases)]

    rows = make_rows("reads", 64)
    parsed = predictor.parser.parse([normalize_phrase(row["phrase"]) for row in rows])
    plain = [row for row, phrase in zip(rows, parsed, strict=True) if not phrase.parts.request]
    for label, batch in (("without", plain), ("with", rows)):
        predictor.parser.clear_cache()
        download = mock.Mock(wraps=tensors.download)
        with (
            mock.patch.object(runner, "download", download),
            mock.patch.object(parsing, "download", download),
        ):
            consume_results(grounder.predict(batch))
        print_row(f"reads from the device in a batch {label} requests", download.call_count)
    predictor.parser.parse_tokens = cache_by_shape(predictor.parser.parse_tokens)
    consume_results(grounder.predict(make_rows("warm-up", 256)))
    # The least of three runs, since a stub runs its network once for a new shape.
    workloads = (make_rows(f"timed-{index}", 512) for index in range(3))
    seconds = min(time_call(consume_results, grounder.predict(w)) / len(w) for w in workloads)
    print_row("Python time for each new phrase, with stubbed networks", f"{seconds * 1e6:.0f} µs")


def benchmark_latency(workload: Workload) -> None:
    """One `locate` at a time, each with a new JPEG and phrase, after a warm-up."""
    grounder = workload.load("default")
    cases = [
        (row["image"], row["phrase"]) for row in workload.make_distinct_rows("latency", 400, 1)
    ]
    times = [time_call(grounder.locate, *case) for case in cases][100:]
    baseline = time_median(
        get_stock_baseline(workload).locate, [(path, [text]) for path, text in cases[:30]]
    )
    print_comparison("`locate`, median", statistics.median(times), baseline)
    print_row("`locate`, 95th percentile", f"{1000 * statistics.quantiles(times, n=20)[-1]:.1f} ms")


def benchmark_throughput(workload: Workload) -> None:
    """Steady-state throughput, after a warm-up that captures the CUDA graphs."""
    grounder, locate = workload.load("default"), get_stock_baseline(workload).locate
    consume_results(grounder.predict(workload.make_distinct_rows("warm-up", 768, 7)))
    rows = workload.make_distinct_rows("throughput", 2048, 7)
    rate = len(rows) / time_call(consume_results, grounder.predict(rows))
    groups = list(itertools.batched(rows, 7))
    cases = [(group[0]["image"], [row["phrase"] for row in group]) for group in groups[:30]]
    baseline = 7 / time_median(locate, cases)
    print_row(
        "`predict`, 7 phrases an image",
        f"{rate:,.0f} phrases/s",
        f"{baseline:,.0f} phrases/s",
        rate / baseline,
    )

    names, paths = list(read_taxonomy().indices)[:80], [group[0]["image"] for group in groups]
    for batch in (paths[:256], paths[256:768]):
        seconds = time_call(
            lambda batch=batch: sum(
                1 for _ in grounder.stream(batch, names, all=True, threshold=0.99)
            )
        )
    baseline = 1 / time_median(locate, [(path, names) for path in paths[:30]])
    rate = len(batch) / seconds
    print_row(
        "80 names with `--all`",
        f"{rate:,.0f} images/s",
        f"{baseline:,.0f} images/s",
        rate / baseline,
    )
