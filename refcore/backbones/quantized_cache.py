"""A disk cache of pretrained encoders in int8. Mapping an entry is faster than quantizing."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from refcore.io import files, hub
from refcore.runtime import int8

_CACHE_VERSION = 1  # increment it when the stored tensors change


def load_quantized_encoder(make: Callable[[], Any], load: Callable[[], Any], source: Path) -> Any:
    """`make` returns the encoder without weights, and `load` with the weights in `source`.

    Entries are keyed by the content of `source`, so its copies share one.
    """
    with torch.device("meta"):
        encoder = make()
    with hub.wrap_read_errors(source):
        checksum = files.get_cached_checksum(source)
    key = repr((_CACHE_VERSION, int8.WEIGHT_STEPS, type(encoder).__name__, checksum))
    path = files.get_cache_directory() / "packed" / hashlib.sha256(key.encode()).hexdigest()[:20]
    with suppress(OSError, SafetensorError, KeyError, RuntimeError):
        return _restore_encoder(encoder, path)
    encoder = load()
    layers = int8.find_linear_layers(encoder, encoder.get_quantizable_modules())
    quantized = {name: int8.quantize_weights(linear) for name, linear in layers.items()}
    del layers  # so that each float32 layer is freed when it is replaced
    tensors = {
        name: tensor.contiguous()
        for name, tensor in encoder.state_dict().items()
        if name.rpartition(".")[0] not in quantized
    }
    tensors |= {
        f"{name}.{field}": tensor
        for name, weights in quantized.items()
        for field, tensor in weights._asdict().items()
    }
    with suppress(OSError, SafetensorError), files.write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path)
    for name, weights in quantized.items():
        encoder.set_submodule(name, int8.Int8Linear(weights))
    return encoder


def _restore_encoder(encoder: Any, path: Path) -> Any:
    for name in int8.find_linear_layers(encoder, encoder.get_quantizable_modules()):
        # The kernel packs a copy, so the file is unmapped after each layer.
        with safe_open(path, "pt") as file:
            tensors = (
                file.get_tensor(f"{name}.{field}") for field in int8.QuantizedWeights._fields
            )
            encoder.set_submodule(name, int8.Int8Linear(int8.QuantizedWeights(*tensors)))
    stored = load_file(path)
    encoder.load_state_dict({name: stored[name] for name in encoder.state_dict()}, assign=True)
    return encoder
