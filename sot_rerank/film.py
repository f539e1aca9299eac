from torch import Tensor, nn


class FiLM(nn.Module):
    """Equation 1: FC_γ(text) ⊙ features ⊕ FC_β(text)."""

    def __init__(self, text_width: int, width: int) -> None:
        super().__init__()
        self.gamma = nn.Linear(text_width, width)
        self.beta = nn.Linear(text_width, width)
        nn.init.ones_(self.gamma.bias)

    def forward(self, features: Tensor, text: Tensor) -> Tensor:
        """[N,...,D] and [N,W] -> [N,...,D]."""
        text = text.reshape(text.shape[0], *[1] * (features.ndim - 2), text.shape[1])
        return self.gamma(text) * features + self.beta(text)
