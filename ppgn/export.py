"""ONNX graphs of a model: one for the image, and one for phrases about it."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppgn import models
from ppgn.detectors import spans
from ppgn.detectors.owl_text import OwlPhraseEncoder, TextTransformer, make_phrase_features
from ppgn.modeling.network import Network
from ppgn.modeling.parser import REQUEST
from refcore.backbones.features import SPANS, ImageFeatures
from refcore.errors import InputError
from refcore.io import outputs

_FEATURES = ["features", "cell_boxes", "cell_keys"]


class ImageGraph(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.encoder = network.image_encoder

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """[B,S,S,3] uint8."""
        features = self.encoder(pixels.permute(0, 3, 1, 2))
        return features.maps[0], features.patch_boxes, features.patch_embeddings


class PhraseGraph(nn.Module):
    def __init__(self, network: Network, text_encoder: TextTransformer) -> None:
        super().__init__()
        self.heads, self.text_encoder = network.heads, text_encoder

    def forward(
        self, features: Tensor, cell_boxes: Tensor, cell_keys: Tensor, tokens: Tensor
    ) -> tuple[Tensor, ...]:
        """One image's outputs, and each word's queries [N,T,SPANS,P] padded with zeros."""
        chains = tokens.flatten(0, 2)
        parents = (torch.arange(chains.shape[1]) - 1).clamp(min=0).expand_as(chains)
        vectors = (self.text_encoder(chains, parents) * (chains == spans.END)[..., None]).sum(1)
        phrases = make_phrase_features(
            vectors.reshape(*tokens.shape[:3], -1),
            tokens[:, :, 0, 0] > 0,
        )
        if self.heads.config.reasoner:
            roles, fields = self.heads.parse(
                self.text_encoder.embed_words(_get_word_tokens(tokens))
            )
            phrases = phrases._replace(roles=roles, fields=fields)
        output = self.heads.predict(
            self.heads.prepare(ImageFeatures([features], cell_boxes, cell_keys)),
            phrases,
            self.heads.config.k,
        )
        assert output.prediction is not None
        return (
            output.prediction.box,
            output.prediction.score,
            output.prediction.found,
            output.proposals.boxes,
            output.proposals.scores,
        )


class RequestGraph(nn.Module):
    def __init__(self, heads: Any, text_encoder: TextTransformer) -> None:
        super().__init__()
        self.heads, self.text_encoder = heads, text_encoder

    def forward(self, tokens: Tensor) -> Tensor:
        """As for `PhraseGraph` -> [N,T], true at the words that only ask for the object."""
        return (
            self.heads.parse(self.text_encoder.embed_words(_get_word_tokens(tokens))).roles
            == REQUEST
        )


def _get_word_tokens(tokens: Tensor) -> Tensor:
    """[N,T,SPANS,P] -> each word's own tokens [N,T,P], with zeros for START and END."""
    return tokens[:, :, 0] * (tokens[:, :, 0] < spans.START)


def export_onnx(model: str | Path, output: Path, overwrite: bool = False) -> None:
    """Write the graphs and tokenizer.json into a directory."""
    with (
        outputs.lock_output(output, is_directory=True, overwrite=overwrite) as lock,
        lock.write_atomically() as directory,
    ):
        _export(model, directory)


def _export(model: str | Path, directory: Path) -> None:
    network = models.read_model(model).eval().requires_grad_(False)
    encoder, config = network.phrase_encoder, network.config
    if (
        not (config.image.kind == "owlvit" and isinstance(encoder, OwlPhraseEncoder))
        or config.image.padding != "none"
        or config.uses_siglip
    ):
        raise InputError(
            f"only models on OWL-ViT alone can be exported, and this one is {config.preset}"
        )
    if config.classes:
        raise InputError(
            "fine-tuned classes need the high-resolution pass, which the exported graphs lack"
        )
    if config.reasoner:
        network.heads.embed_vocabulary(network.detector)
    image_graph = ImageGraph(network)
    pixels = torch.zeros(2, config.image.size, config.image.size, 3, dtype=torch.uint8)
    tokens = F.pad(torch.tensor([spans.START, 320, spans.END]), (0, 2)).repeat(2, 7, SPANS, 1)
    size = torch.export.Dim.DYNAMIC
    directory.mkdir()
    encoder.splitter.tokenizer.save(str(directory / "tokenizer.json"))
    _write_graph(image_graph, {"pixels": pixels}, [{0: size}], _FEATURES, directory / "image.onnx")
    inputs = dict(zip(_FEATURES, image_graph(pixels[:1]), strict=True)) | {"tokens": tokens}
    names = ["box", "score", "found", "proposals", "proposal_scores"]
    _write_graph(
        PhraseGraph(network, encoder.transformer),
        inputs,
        [None, None, None, {0: size, 1: size, 3: size}],
        names,
        directory / "phrase.onnx",
    )
    if config.reasoner:
        graph = RequestGraph(network.heads, encoder.transformer)
        shapes = [{0: size, 1: size, 3: size}]
        _write_graph(graph, {"tokens": tokens}, shapes, ["is_request"], directory / "request.onnx")


def _write_graph(
    graph: nn.Module, inputs: dict[str, Tensor], shapes: list[Any], names: list[str], path: Path
) -> None:
    with warnings.catch_warnings(action="ignore"):  # of deprecations inside the exporter
        program = torch.onnx.export(
            graph.eval(), tuple(inputs.values()), input_names=list(inputs), output_names=names,
            dynamic_shapes=shapes, optimize=False, verbose=False,
        )  # fmt: skip
    assert program
    from onnxscript import optimizer

    # The exporter's other optimizations take a third of the time, and a runtime repeats them.
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    program.save(path, external_data=False)
