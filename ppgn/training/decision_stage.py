"""Trains all that a model on a detector has beside stage 1 and the ranker."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ppgn import models
from ppgn.config import Preset
from ppgn.detectors.owl_config import OwlConfig
from ppgn.modeling.grounding import MAX_INSTANCES
from ppgn.training import reasoner
from ppgn.training.calibration import with_score_threshold
from ppgn.training.crop_scorer import train_crop_scorer
from ppgn.training.derived.expressions import ExpressionComposer
from ppgn.training.derived.geometric import derive_geometric_phrases
from ppgn.training.derived.scene import LabelledScene
from ppgn.training.examples import LabelledImage
from ppgn.training.instance_scorer import train_instance_scorer
from ppgn.training.parser import train_parser
from ppgn.training.scenes import CachedScenes
from ppgn.training.tensor_batches import fit_module
from ppgn.training.vocabulary import fill_vocabulary, list_wordings
from refcore.errors import InputError
from refcore.io import hub
from refcore.training.runs import TrainingRun, split_held_out

PARSER_WEIGHTS = models.SHIPPED_DIRECTORY / "parser.safetensors"
# These modules are small, so more images would only cost time and memory.
_MAX_INSTANCE_IMAGES, _MAX_REASONER_IMAGES, _MAX_RESPONSE_IMAGES = 3000, 1500, 400
_MIN_FAMILIAR_ROWS = 3
_MAX_THRESHOLD = 0.25  # of `score`; held-out rows may lower it


@dataclass
class DecisionStageTrainer:
    run: TrainingRun
    config: Preset
    scenes: CachedScenes
    images: Sequence[LabelledImage]  # that stage 1 and the ranker train on
    unseen: Sequence[LabelledImage]  # the held-out images, then those that have only object boxes

    @cached_property
    def composer(self) -> ExpressionComposer:
        labelled = map(LabelledScene.from_image, (*self.images, *self.unseen))
        return ExpressionComposer(labelled, random.Random(self.config.train.seed))

    def add_derived_examples(self) -> None:
        """For stage 1 and the ranker: longer phrases, or positional ones where there are no others."""
        for image in self.images:
            scene = LabelledScene.from_image(image)
            derived = self.composer.derive_long_phrases(scene)
            positional = [p for p in derive_geometric_phrases(scene, self.composer.rng) if p.boxes]
            derived += self.composer.rng.sample(
                positional, min(len(positional), 1 if image.rows else 8)
            )
            image.examples += [image.make_example(*phrase) for phrase in derived]

    def train_part_grounder(self) -> None:
        """The parser, the vocabulary, the instance scorer and the colour probe."""
        network, scenes, images = (
            self.scenes.predictor.network,
            self.scenes,
            [*self.images, *self.unseen],
        )
        grounder, phrases = network.heads.grounder, [row.phrase for i in images for row in i.rows]
        assert network.detector and isinstance(network.config.text, OwlConfig)
        patch_count = (scenes.size // network.detector.patch_size) ** 2
        if self.config.k > (max_k := patch_count + MAX_INSTANCES):
            raise InputError(
                f"image.size={scenes.size} gives {max_k} candidate boxes, fewer than k={self.config.k}"
            )
        if network.config.text.name == OwlConfig().name:
            grounder.parser.load_state_dict(hub.read_tensors(PARSER_WEIGHTS))
        else:  # the shipped one reads that checkpoint's token embeddings
            train_parser(
                self.run, grounder.parser, network.phrase_encoder, phrases, self.config.parser_train
            )
        network.phrase_encoder.precompute(list_wordings(), scenes.cache.embed_in_chunks)
        sample = _sample_images(images, _MAX_RESPONSE_IMAGES)
        scenes.fill(sample, scenes.high_size)
        features = (scenes.read_view(image, scenes.high_size).features for image in sample)
        fill_vocabulary(grounder, network.detector, features, self._list_familiar_names())
        scenes.predictor.parser.clear_cache()
        if labelled := _sample_images([i for i in images if i.object_rows], _MAX_INSTANCE_IMAGES):
            train_instance_scorer(self.run, self.config, scenes, labelled)
            scenes.predictor.parser.clear_cache()
        calibration = with_score_threshold(network.config.calibration, _MAX_THRESHOLD)
        network.heads.config = network.config.with_changes(
            {"calibration": calibration.model_dump()}
        )
        scenes.fill(self.images, scenes.size)
        reasoner.fit_colour_probe(scenes, self.images)

    def _list_familiar_names(self) -> set[str]:
        """The labelled categories or, without object boxes, the frequent subjects."""
        if categories := {row.phrase for image in self.images for row in image.object_rows}:
            return categories
        parsed = self.scenes.predictor.parser.parse([r.phrase for i in self.images for r in i.rows])
        counts = Counter(word for phrase in parsed for word in phrase.parts.subject.split()[-1:])
        return {word for word, count in counts.items() if count >= _MIN_FAMILIAR_ROWS}

    def derive_reasoner_examples(self) -> list[reasoner.ImageExamples]:
        rng = self.composer.rng = random.Random(self.config.train.seed)
        unseen = self.unseen[:_MAX_REASONER_IMAGES]
        return [reasoner.derive_examples(image, self.composer, rng) for image in unseen]

    def train_reasoner(self) -> None:
        """And then the crop scorer, if the model has one."""
        heads, settings = self.scenes.predictor.network.heads, self.config.reasoner_train
        items = self.derive_reasoner_examples()
        if any(item.examples for item in items):
            rows = reasoner.collect_reasoner_rows(self.scenes, items)
            fit_module(
                "reasoner", heads.reasoner, reasoner.compute_losses, rows, settings, self.run
            )
        if heads.crop_scorer:
            phrases = [row.phrase for image in self.images for row in image.rows]
            train_crop_scorer(self.run, self.config, self.scenes, items, phrases)


def _sample_images(images: Sequence[LabelledImage], count: int) -> list[LabelledImage]:
    others, sample = split_held_out(images, 1, count)
    return [*sample, *others][:count]
