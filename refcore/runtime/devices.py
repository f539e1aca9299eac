"""Choosing a device and a precision, and working on a device safely."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor

from refcore.errors import InputError, make_choice_error, summarize_error
from refcore.runtime import int8

Precision = Literal["float32", "bfloat16", "int8"]


_LOCKS: dict[torch.device, threading.RLock] = {}


def choose_device(name: str | torch.device | None, gpu: int | None = None) -> torch.device:
    """The device asked for, or else the GPU where one works. `gpu` is which, among several."""
    if name is not None:
        return _tried(name if gpu is None or str(name) != "cuda" else f"cuda:{gpu}")
    for kind, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)):
        if backend.is_available():
            try:
                return choose_device(kind, gpu)
            except InputError as error:
                if gpu is not None:  # the other processes would not follow
                    raise
                warnings.warn(f"{error}; using the CPU", stacklevel=2)
    return torch.device("cpu")


def _tried(name: str | torch.device) -> torch.device:
    """Run a kernel: a GPU that is too old for this build of torch can still allocate."""
    try:
        with _lock(torch.device(name)):
            one = torch.ones(1, device=name)
            (one + one).cpu()
        return one.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {str(name)!r}: {summarize_error(error)}") from None


def choose_precision(name: str | None, device: torch.device, takes_int8: bool = True) -> Precision:
    """The precision asked for, or else the fastest that the device and the encoder have."""
    if name is None:
        if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
            return "bfloat16"
        return "int8" if takes_int8 and device.type == "cpu" and int8.is_available() else "float32"
    if name not in get_args(Precision):
        raise make_choice_error("precision", name, get_args(Precision))
    if name == "int8" and not (device.type == "cpu" and int8.is_available()):
        raise InputError("int8 needs an x86 CPU, and a torch whose int8 kernels pass their check")
    if name == "int8" and not takes_int8:
        raise InputError("this model's image encoder has no int8 form; use float32 or bfloat16")
    return cast(Precision, name)


@contextlib.contextmanager
def device_context(device: torch.device) -> Iterator[None]:
    """A GPU for this thread alone and on its default stream, without the caller's autocast.

    One queue cannot race with itself, and MPS ends the process if two threads use it at once.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_lock(device))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def inference_context(device: torch.device) -> Iterator[None]:
    with device_context(device), torch.inference_mode():
        yield


def _lock(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "cpu":
        return contextlib.nullcontext()
    return _LOCKS.setdefault(torch.device(device.type, device.index or 0), threading.RLock())


def is_out_of_memory(error: RuntimeError) -> bool:
    return "out of memory" in str(error)  # MPS has no class for it


def run_with_oom_retry[T, R](work: Callable[[Sequence[T]], list[R]], batch: Sequence[T]) -> list[R]:
    """`work(batch)` or, where the device runs out of memory, the same on each half."""
    try:
        return work(batch)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    if len(batch) == 1:
        raise InputError("the device is out of memory even for a batch of one; try --device cpu")
    middle = len(batch) // 2  # by now the error has let go of the failed attempt's tensors
    return run_with_oom_retry(work, batch[:middle]) + run_with_oom_retry(work, batch[middle:])


def upload(values: Any, device: torch.device) -> Tensor:
    """A blocking copy to CUDA would wait for every queued kernel."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")
