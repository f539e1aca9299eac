"""The GPU path. All but CUDA's own part of it also runs on a CPU."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import iou
from torch.utils._python_dispatch import TorchDispatchMode

import ppgn
from ppgn import models
from ppgn.inference.acceleration import accelerate_predictor
from ppgn.inference.jobs import Job
from ppgn.training.batches import Batch
from ppgn.training.objective import Objective
from refcore.heads.proposals import Targets
from refcore.pipeline.image_pipeline import GPU_BATCH_LIMITS
from refcore.runtime import devices, int8
from refcore.runtime.cuda_graphs import CapturedGraph, CudaGraphRunner
from refcore.runtime.launch import Launch
from refcore.tensors import map_tensors
from refcore.training.loop import get_loader_worker_count
from refcore.training.optimization import TrainConfig

pytestmark = pytest.mark.downloads


class HostSyncDetector(TorchDispatchMode):
    """Fails on reading a value from the device, and on the `other_operators`."""

    def __init__(self, *other_operators):
        super().__init__()
        reads = "_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select"
        self.forbidden = *reads, *other_operators

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket.__name__ not in self.forbidden, operation
        return operation(*arguments, **(options or {}))


def capture_on_cpu(call):
    """Stands in for a CUDA graph: a replay reads the recorded inputs and overwrites the outputs."""
    with HostSyncDetector("lift_fresh"):  # nor can a graph make a tensor from Python's values
        outputs = call()
    return CapturedGraph(lambda: map_tensors(torch.Tensor.copy_, outputs, call()), outputs)


def use_gpu_batch_limits(grounder):
    predictor = grounder.predictor
    for part in (predictor.pipeline, predictor.parser, predictor.runner.sampler):
        part.limits = GPU_BATCH_LIMITS


def make_mixed_rows(photos):
    phrases = {
        "cats.jpg": ["left cat"],
        "coffee.jpg": ["cup", "spoon", "the cup " + "that is there " * 12] + ["saucer"] * 9,
        "astronaut.jpg": ["helmet", "woman", "flag"],
    }
    boxes = [
        [10, 10, 200, 200],
        [150, 15, 400, 300],
        [320, 60, 430, 330],
        [5, 5, 400, 390],
        [90, 90, 120, 130],
    ]
    return [
        {"image": photos / name, "phrase": phrase, "proposals": boxes[: 2 + number % 4]}
        for name in phrases
        for number, phrase in enumerate(phrases[name])
    ]


@pytest.mark.parametrize("task", ["predict", "rank"])
def test_padded_batches_and_replays_match_eager_results(photos, task):
    grounder, job = ppgn.load("fast", "cpu", "float32"), Job(task)
    eager = [result["prediction"] for _, result in grounder.run(make_mixed_rows(photos), job)]
    use_gpu_batch_limits(grounder)
    accelerate_predictor(grounder.predictor, capture=capture_on_cpu)
    for rows in (
        make_mixed_rows(photos),
        make_mixed_rows(photos),
        make_mixed_rows(photos)[::-1],
    ):  # the third is replayed
        batched = [result["prediction"] for _, result in grounder.run(rows, job)]
    for actual, expected in zip(batched[::-1], eager, strict=True):
        assert actual["box"] == pytest.approx(expected["box"], abs=0.05)
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-3)


def capture_stale_graph(call):
    return CapturedGraph(lambda: None, call())


def fail_capture(call):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("record", [capture_stale_graph, fail_capture])
def test_a_bad_capture_falls_back_to_eager(record):
    doubled = CudaGraphRunner(lambda values: 2 * values, record)
    with pytest.warns(UserWarning, match="graphs are off"):
        assert [doubled(torch.tensor(float(n))).item() for n in range(6)] == [0, 2, 4, 6, 8, 10]


def test_out_of_memory_a_batch_is_halved(photos):
    grounder, sizes = ppgn.load("fast", "cpu", "float32"), []
    eager = [result["prediction"]["box"] for result in grounder.predict(make_mixed_rows(photos))]

    def make_oom_hook(max_size):
        def hook(module, inputs):
            sizes.append(len(inputs[0] if torch.is_tensor(inputs[0]) else inputs[1].mask))
            if sizes[-1] > max_size:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        return hook

    use_gpu_batch_limits(grounder)
    grounder.predictor.network.image_encoder.register_forward_pre_hook(make_oom_hook(1))
    grounder.predictor.network.heads.fusion.register_forward_pre_hook(make_oom_hook(2))
    halved = [result["prediction"]["box"] for result in grounder.predict(make_mixed_rows(photos))]
    assert max(sizes) > 4
    torch.testing.assert_close(halved, eager, atol=0.05, rtol=0)
    grounder.predictor.network.heads.fusion.register_forward_pre_hook(make_oom_hook(0))
    with pytest.raises(ppgn.InputError, match="out of memory even"):
        grounder.locate(photos / "cat.jpg", "cat")


def test_many_proposals_make_small_batches(photos):
    grounder, sizes = ppgn.load("fast", "cpu", settings={"k": 300}), []
    use_gpu_batch_limits(grounder)
    grounder.predictor.network.heads.fusion.register_forward_pre_hook(
        lambda module, inputs: sizes.append(len(inputs[1].mask))
    )
    grounder.locate(photos / "cat.jpg", ["cat"] * 9)
    assert max(sizes) == 4


def test_a_gpu_that_cannot_run_a_kernel_is_not_the_default(monkeypatch):
    ones = torch.ones

    def without_kernels(*size, device):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available")
        return ones(*size, device=device)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", without_kernels)
    with pytest.warns(UserWarning, match="no kernel image.*using the CPU"):
        assert devices.choose_device(None).type == "cpu"
    with pytest.raises(ppgn.InputError, match="'cuda:3'"):  # a process of a launch tries its own
        devices.choose_device(None, gpu=3)


def test_bfloat16_is_asked_of_the_chosen_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7 + gpu.index, 0))
    chosen = [devices.choose_precision(None, torch.device("cuda", index)) for index in (0, 1)]
    assert chosen == ["float32", "bfloat16"]


def test_mps_is_used_by_one_thread_at_a_time():
    inside = []

    def work(device):
        with devices.device_context(torch.device(device)):
            inside.append(device)
            time.sleep(0.01)
            together = len(inside)
            inside.pop()
        return together

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, ["mps", "mps:0"] * 4)) == {1}


@pytest.mark.skipif(not int8.is_available(), reason="needs an x86 CPU")
def test_int8_kernels_that_differ_give_way_to_float32(monkeypatch):
    monkeypatch.setattr(int8, "is_available", int8.is_available.__wrapped__)
    monkeypatch.setattr(int8, "WEIGHT_STEPS", 400)  # which overflows a byte
    with pytest.warns(UserWarning, match="fail their check"):
        assert ppgn.load("fast", "cpu").precision == "float32"


def test_a_launcher_leaves_the_loader_its_workers(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    assert get_loader_worker_count(TrainConfig(), torch.device("cuda"), Launch(0, 4, 0, 4)) == 7


def test_bfloat16_agrees_with_the_default_precision(photos, grounder):
    other = ppgn.load("default", "cpu", "bfloat16", {"image.size": 256})
    match = other.locate(photos / "coffee.jpg", "the cup")
    assert iou(match.box, grounder.locate(photos / "coffee.jpg", "the cup").box) >= 0.7


@pytest.mark.parametrize("model", ["accurate", "sot"])
@torch.no_grad()
def test_the_networks_are_each_one_graph(photos, model):
    grounder = ppgn.load(model, "cpu", "float32", {"image.size": 128})
    network = grounder.predictor.network

    def check_full_graph(function, *arguments):
        with HostSyncDetector():
            expected = function(*arguments)
        torch.testing.assert_close(
            torch.compile(function, fullgraph=True, backend="eager")(*arguments), expected
        )
        return expected

    images = check_full_graph(
        network.image_encoder, torch.randint(256, (2, 3, 128, 128), dtype=torch.uint8)
    )
    check_full_graph(
        network.phrase_encoder.transformer,
        torch.tensor([[49406, 320, 49407]]),
        torch.tensor([[0, 0, 1]]),
    )
    phrases = network.encode_phrases(grounder.predictor.parser.parse(["cat", "left red car"] * 2))
    images = check_full_graph(network.heads.prepare, images)
    check_full_graph(network.heads.predict, images, phrases, 4)
    check_full_graph(network.heads.detect, images, phrases, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.filterwarnings("error:.* off")
def test_cuda_agrees_with_the_cpu(photos, precision):
    loaded = []
    for options in ({"device": "cpu", "precision": "float32"}, {"precision": precision}):
        torch.manual_seed(0)
        loaded.append(ppgn.load(random_weights=True, **options))  # which needs no network
    for _ in range(4):  # eager, captured, then replayed
        eager, fast = (
            torch.tensor(
                [
                    [list(proposal["modules"].values()) for proposal in result["proposals"][:2]]
                    for _, result in grounder.run(make_mixed_rows(photos), Job("rank"))
                ]
            )
            for grounder in loaded
        )
        torch.testing.assert_close(
            fast, eager, atol=0.01 if precision == "float32" else 0.1, rtol=0
        )


def load_on_cuda():
    torch.manual_seed(0)
    return ppgn.load(device="cuda", random_weights=True)


def locate_boxes(grounder, path):
    matches = grounder.locate(path, ["the left one", "a man in a blue coat"])
    return [*matches.xyxy.flatten(), *matches.scores]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.* off")
def test_threads_capture_and_replay_the_graphs_of_two_grounders(photos):
    paths = [photos / name for name in ("cats.jpg", "coffee.jpg", "astronaut.jpg")]
    expected = {path: locate_boxes(load_on_cuda(), path) for path in paths}
    cases = [
        (grounder, path) for grounder in (load_on_cuda(), load_on_cuda()) for path in paths
    ] * 20
    with ThreadPoolExecutor(8) as pool:
        for (_, path), actual in zip(
            cases, pool.map(lambda case: locate_boxes(*case), cases), strict=True
        ):
            assert actual == pytest.approx(expected[path], abs=0.01)
    assert cases[0][0].predictor.pipeline.encode_pixels.graphs


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.* off")
def test_graphs_replay_after_another_grounder_is_freed(photos):
    first, second = load_on_cuda(), load_on_cuda()
    expected = locate_boxes(second, photos / "cats.jpg")
    for grounder in [first, second] * 3:
        locate_boxes(grounder, photos / "cats.jpg")
    del first, grounder
    gc.collect()
    torch.cuda.empty_cache()
    garbage = [torch.full([2**size], torch.nan, device="cuda") for size in range(10, 27)]
    assert second.predictor.pipeline.encode_pixels.graphs
    assert locate_boxes(second, photos / "cats.jpg") == pytest.approx(expected, abs=0.01)
    assert all(tensor.isnan().all() for tensor in garbage)


@pytest.mark.parametrize("preset", ["ppgn-paper", "sot-cnn-paper", "sot-trans-paper"])
def test_a_training_step_reads_nothing_from_the_device(preset):
    network = models.create_random_network(preset, {"image.size": 64, "image.width": 4})
    boxes, flags = torch.tensor([0.1, 0.2, 0.6, 0.7]).expand(2, 1, 4), torch.ones(2).bool()
    pixels = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    batch = Batch(pixels, ["cup", "man on the left"], Targets(boxes, boxes, flags, boxes), ~flags)
    objective = Objective(network, network.config.trained, False, None).train()
    with HostSyncDetector():
        sum(objective(batch).values()).backward()
