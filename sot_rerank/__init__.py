"""The one-stage path: suspected object transformation, in a CNN and in a transformer."""

from sot_rerank.block import SotConfig, SuspectedObjectTransformation
from sot_rerank.cnn import SotCnn, SotCnnConfig
from sot_rerank.transformer import SotTrans, SotTransConfig

__all__ = [
    "SotCnn",
    "SotCnnConfig",
    "SotConfig",
    "SotTrans",
    "SotTransConfig",
    "SuspectedObjectTransformation",
]
