"""Stage 2: the modular attention network, which ranks any boxes for a phrase."""

from mattnet.config import MODULES, RankerConfig
from mattnet.ranker import Ranker, Ranking

__all__ = ["MODULES", "Ranker", "RankerConfig", "Ranking"]
