"""Stage 1: the phrase-guided proposal generation network."""

from ppgn.proposer.network import Proposer, ProposerConfig

__all__ = ["Proposer", "ProposerConfig"]
