"""BERT as the phrase encoder."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from refcore.backbones.base import (
    PhraseEncoder,
    PhraseEncoderConfig,
    PretrainedFiles,
    WeightsSource,
)
from refcore.backbones.features import PhraseFeatures
from refcore.errors import InputError
from refcore.io import hub
from refcore.runtime.devices import upload
from refcore.tensors import pad_rows, round_up


class BertConfig(PhraseEncoderConfig):
    kind: Literal["bert"] = "bert"
    name: str = "google-bert/bert-base-uncased"
    revision: str | None = None

    @property
    def pretrained_files(self) -> tuple[PretrainedFiles, ...]:
        files = ("model.safetensors", "config.json", "vocab.txt", "tokenizer_config.json")
        return (PretrainedFiles("bert", self.name, self.revision, files),)

    def build(self, source: WeightsSource) -> PhraseEncoder:
        import transformers

        if source.weights == "random":
            network = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
            return Bert(network, transformers.BertTokenizer()).set_frozen(True)
        (pretrained,) = self.pretrained_files
        weights, *_ = [source.get_file(pretrained, name) for name in pretrained.files]
        state_dict = {
            name.removeprefix("bert.")
            .replace(".gamma", ".weight")
            .replace(".beta", ".bias"): tensor
            for name, tensor in hub.read_tensors(weights).items()
        }
        # `from_pretrained` would print a report that only a process-wide setting silences.
        with hub.wrap_read_errors(directory := weights.parent):
            config = transformers.BertConfig.from_pretrained(directory)
            network = transformers.BertModel(config, add_pooling_layer=False)
            network.load_state_dict({name: state_dict[name] for name in network.state_dict()})
            return Bert(network, transformers.BertTokenizer.from_pretrained(directory)).set_frozen(
                True
            )


class Bert(PhraseEncoder):
    """Frozen, and averaged over its last four layers, as in FAOA."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        self.width = model.config.hidden_size

    def get_quantizable_modules(self) -> list[nn.Module]:
        return [self] if self.precision == "bfloat16" else []

    @torch.no_grad()
    def encode(self, phrases: Sequence[str], multiple: int = 1) -> PhraseFeatures:
        tokens = [self.tokenizer.encode(phrase, verbose=False) for phrase in phrases]
        length, limit = max(map(len, tokens)), self.model.config.max_position_embeddings
        if length > limit:
            raise InputError(f"a phrase has {length} tokens; BERT reads at most {limit}")
        ids = upload(pad_rows(tokens, len(tokens), round_up(length, multiple)), self.model.device)
        # Given a [N,T] mask, transformers would read it from the device to see if it is needed.
        bias = torch.where(ids > 0, 0, -torch.inf).to(self.model.dtype)[:, None, None]
        layers = self.model(ids, bias, output_hidden_states=True).hidden_states
        words = torch.stack(layers[-4:]).float().mean(0)
        return PhraseFeatures(words, ids > 0, words[:, 0])

    def tokenize(self, phrase: str) -> list[str]:
        return ["[CLS]", *self.tokenizer.tokenize(phrase), "[SEP]"]
