"""Stage 1 of search: scores images for a phrase, using only their stored regions."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppgn.inference.predictor import Predictor
from ppgn.modeling.taxonomy import read_taxonomy
from ppgn.search.regions import decode_regions
from ppgn.search.store import IndexedImage
from refcore.images.transform import ImageTransform
from refcore.pixel_box import Box
from refcore.runtime.devices import inference_context
from refcore.tensors import map_tensors

_BATCH_SIZE = 64  # images


class Candidate(NamedTuple):
    image: IndexedImage
    box: Box
    score: float


class SearchQuery:
    """A phrase, parsed as in `locate`."""

    def __init__(self, predictor: Predictor, phrase: str) -> None:
        self.predictor, network = predictor, predictor.network
        assert network.detector
        self.grid_size = network.config.image.size // network.detector.patch_size
        (parsed,) = predictor.parser.parse_as_members([phrase])
        self.phrase, self.parts = parsed.text, parsed.parts
        with inference_context(predictor.device):
            self.features = predictor.network.encode_phrases([parsed], ranked=False)
        taxonomy = read_taxonomy()
        concept = taxonomy.indices.get(self.parts.subject)
        self.is_in_vocabulary = concept is not None
        # SigLIP scores "man" poorly, and takes a crop of a shirt for its wearer.
        self.is_verifiable = not any(
            concept in taxonomy.get_descendants(name) for name in ("person", "clothing")
        )

    def list_embeddings(self) -> list[Tensor]:
        """An image is shortlisted if it is near any of these embeddings [E]."""
        with inference_context(self.predictor.device):
            subject, landmark, described = self.predictor.network.heads.embed_parts(self.features)[
                0
            ].cpu()
        is_affirmative = not self.parts.negation
        return [
            subject,
            *[described] * (bool(self.parts.attributes) and is_affirmative),
            *[landmark] * (bool(self.parts.landmark) and is_affirmative),
        ]

    def propose(self, images: Sequence[IndexedImage]) -> list[Candidate]:
        """Best first."""
        batches = map(self._propose_batch, itertools.batched(images, _BATCH_SIZE))
        return sorted(itertools.chain.from_iterable(batches), key=lambda item: -item.score)

    def _propose_batch(self, images: Sequence[IndexedImage]) -> list[Candidate]:
        def expand(tensor: Tensor) -> Tensor:
            return tensor.expand(len(images), *tensor.shape[1:])

        with inference_context(self.predictor.device):
            regions = map_tensors(
                lambda tensor: tensor.to(self.predictor.device),
                decode_regions([image.regions for image in images], self.grid_size),
            )
            matches = self.predictor.network.heads.score_regions(
                regions, map_tensors(expand, self.features)
            )
            scores, indices = matches.scores.max(1)
            boxes = matches.boxes[torch.arange(len(indices)), indices].cpu().numpy()
            padding = self.predictor.network.config.image.padding
            return [
                Candidate(image, Box(*pixels.round(2).tolist()), score)
                for image, box, score in zip(images, boxes, scores.tolist(), strict=True)
                for pixels in [ImageTransform(*image.size, padding).to_pixels(box)]
            ]
