import numpy as np
import torch
from scipy.signal import correlate

from ppgn.proposer.normalization import TextConditionalNormalization


def test_equations_1_and_2():
    torch.manual_seed(0)
    module = TextConditionalNormalization(5, 3).eval().requires_grad_(False)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.2, 1).sub_(0.6 * (tensor.ndim > 1))
    visual, text = torch.randn(2, 4, 4, 3), torch.randn(2, 5)
    w = {name: tensor.numpy() for name, tensor in module.state_dict().items()}

    for actual, v, sentence in zip(module(visual, text), visual.numpy(), text.numpy(), strict=True):
        p = np.tanh(w["scaling.weight"] @ sentence + w["scaling.bias"])
        q = np.tanh(w["shifting.weight"] @ sentence + w["shifting.bias"])
        f1 = (v * p + q) @ w["f1.0.weight"].T + w["f1.0.bias"]
        f1 = (f1 - f1.mean((0, 1))) / np.sqrt(f1.var((0, 1)) + 1e-5) * w["f1.1.weight"] + w[
            "f1.1.bias"
        ]
        inner = np.pad(np.maximum(f1 + v, 0), ((1, 1), (1, 1), (0, 0)))
        f2 = np.concatenate(
            [correlate(inner, kernel.transpose(1, 2, 0), "valid") for kernel in w["f2.0.weight"]],
            -1,
        )
        f2 = (f2 - w["f2.1.running_mean"]) / np.sqrt(w["f2.1.running_var"] + 1e-5) * w[
            "f2.1.weight"
        ] + w["f2.1.bias"]
        np.testing.assert_allclose(actual, np.maximum(f2, 0), atol=1e-4)
