"""From labelled rows to a model directory."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mattnet.losses import find_frequent_attributes
from ppgn import models
from ppgn.config import Calibration, ModelConfig, Preset, Recipe
from ppgn.inference.predictor import Predictor
from ppgn.inference.spelling import SpellingCorrector
from ppgn.modeling.network import Network
from ppgn.presets import PRESETS, get_preset
from ppgn.settings import apply_settings
from ppgn.training.calibration import fit_calibration, fit_score_threshold
from ppgn.training.class_finetuning import Gain, learn_classes
from ppgn.training.class_head import split_class_rows
from ppgn.training.decision_stage import DecisionStageTrainer
from ppgn.training.examples import LabelledImage, group_by_image
from ppgn.training.heads import train_heads
from ppgn.training.scenes import CachedScenes
from ppgn.training.subjects import add_legacy_subjects, add_subjects
from ppgn.training.validation import Validator
from refcore import model_directory
from refcore.backbones.base import WeightsSource
from refcore.backbones.recurrent import RecurrentConfig, build_vocabulary
from refcore.data.readers.data import Data
from refcore.data.rows import Row
from refcore.data.text import mirror_phrase
from refcore.errors import InputError
from refcore.runtime.devices import choose_precision
from refcore.training.cache import TensorCache
from refcore.training.runs import TrainingRun, split_held_out
from refcore.training.trainer import Trainer

# Short, since a few hundred rows are soon learned; and the best held-out weights are kept.
_FINE_TUNING = {
    "data.mirror": False,  # the user's words for sides are not known
    "data.phrases_per_step": 12,
    "data.phrases_per_image": 4,
    "data.rehearsal": 2.0,
    "data.held_out": 0.15,
    "data.most_held_out": 70,
    "train.epochs": 4,
    "train.min_steps": 300,
    "train.max_steps": None,
    "train.learning_rate": 1e-3,
    "train.weight_decay": 0,
    "train.average": 0,
    "train.validations": 6,
    "train.keep_best": True,
}
_MAX_VALIDATION_IMAGES = 250  # of the held-out ones
_ROWS_PER_RARE_WORD = 2000  # in more rows than this, a word that occurs once is taken for a typo


@dataclass(frozen=True)
class Report:
    directory: Path
    held_out_rows: int = 0
    before: float | None = None  # Acc@0.5 on the held-out rows, when fine-tuning
    after: float | None = None
    classes: Gain | None = None

    def summary(self) -> str:
        lines = []
        if self.after is not None:
            before = "" if self.before is None else f"{self.before:.1f} before, "
            lines.append(
                f"Acc@0.5 on {self.held_out_rows:,} held-out rows: {before}{self.after:.1f} after"
            )
        if self.classes:
            lines.append("AP50 on {}: {:.1f} before, {:.1f} after".format(*self.classes))
        return "\n".join(lines)

    @property
    def scores(self) -> dict[str, float]:
        scores = {f"Acc@0.5 on {self.held_out_rows:,} rows of held-out training images": self.after}
        scores |= {f"AP50 on {self.classes.images}": self.classes.after} if self.classes else {}
        return {name: score for name, score in scores.items() if score is not None}


def choose_config(start: Path | None, preset: str | None, settings: Mapping[str, Any]) -> Preset:
    if start is None:
        return apply_settings(get_preset(preset or "default"), settings)
    model = model_directory.read_config(start, ModelConfig)
    recipe = PRESETS[model.preset].project(Recipe) if model.preset in PRESETS else Recipe()
    config = Preset(**model.model_dump(), **recipe.model_dump())
    is_finetuning = config.open_vocabulary and settings.get("stages") != "reasoner"
    return apply_settings(config.with_changes(_FINE_TUNING if is_finetuning else {}), settings)


def read_rows(data: Data, split: str, config: Preset) -> Iterable[Row]:
    """A RefCOCO split comes with its images' object boxes, for a new decision stage."""
    has_objects = split == "train" and config.trains_decision_stage
    return itertools.chain(data, data.read_object_rows() if has_objects else ())


def train_rows(
    run: TrainingRun, rows: Sequence[Row], config: Preset, start: Path | None, val: Sequence[Row]
) -> Report:
    """Train on rows that have passed `refcore.data.checks`, and write the model."""
    if config.stages == "reasoner" and not (start and config.trains_decision_stage):
        raise InputError(
            "stages=reasoner needs --from a model of format 3 or later that has a reasoner"
        )
    learns_classes = bool(start and config.open_vocabulary and config.stages == "both")
    has_class_rows = learns_classes or config.trains_decision_stage
    class_rows, phrase_rows = split_class_rows(rows) if has_class_rows else ([], list(rows))
    # What ppgn missed, and nobody has checked, may well be present. A crowd alone has no label.
    phrase_rows = [
        r for r in phrase_rows if r.boxes or (r.boxes is not None and not r.model_labelled)
    ]
    if unchecked := sum(r.model_labelled for r in rows) - sum(
        r.model_labelled for r in phrase_rows
    ):
        run.log(f"left out {unchecked:,} rows that ppgn labelled and nobody has checked")
    classes, objects = (class_rows, []) if learns_classes else ([], class_rows)
    if phrase_rows or not classes:
        phrase_val = [r for r in val if r.boxes is not None and not (classes and r.is_class)]
        network, report = _train_phrases(run, phrase_rows, objects, config, start, phrase_val)
    else:
        run.begin(config, config.train.seed, rows)
        network, report = create_training_network(config, start, run.device), Report(run.output)
    if run.launch.is_main:
        if classes:
            predictor = Predictor(network.eval(), run.device, is_final=False)
            class_val = [row for row in val if row.is_class]
            report = replace(
                report, classes=learn_classes(run, predictor, classes, config, class_val)
            )
        weights = models.get_stored_weights(network)
        run.finish(network.config, config.project(Recipe), weights, start, report.scores)
    return report


def split_images(
    rows: Sequence[Row], object_rows: Sequence[Row], config: Preset
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """The images that stage 1 and the ranker train on, and the others: first the held-out ones,
    then those that have only object boxes."""
    if not any(row.boxes for row in (*rows, *object_rows)):
        raise InputError("no training row has a box")
    images = group_by_image(rows, config.image.padding, object_rows)
    described = [image for image in images if image.rows or not rows]
    training, held_out = split_held_out(described, config.data.held_out, config.data.most_held_out)
    return training, held_out + [image for image in images if rows and not image.rows]


def _train_phrases(
    run: TrainingRun,
    rows: Sequence[Row],
    object_rows: Sequence[Row],
    config: Preset,
    start: Path | None,
    val: Sequence[Row],
) -> tuple[Network, Report]:
    images, unseen = split_images(rows, object_rows, config)
    stages, inherited, trains_decision = (
        config.list_stages(),
        config.trained,
        config.trains_decision_stage,
    )
    config = fit_config_to_data(config, images)
    run.begin(config, config.train.seed, [*rows, *object_rows])
    network = create_training_network(config, start, run.device)
    _add_rare_words(network, rows)
    held_images = {image.path: image for image in unseen[:_MAX_VALIDATION_IMAGES] if image.rows}
    run.log(
        f"training on {sum(len(image.rows) for image in images):,} rows of {len(images):,} images; {sum(bool(image.rows) for image in unseen)} more images are held out"
    )
    if trains_decision and not object_rows:
        run.log(
            "the data has no object boxes, so the instance scorer keeps the detector's scores, and ordinals, relations and absent objects are learned only from the rows given; add a COCO instances file to derive them"
        )
    predictor = Predictor(network, run.device, is_final=False)
    cache = TensorCache(gigabytes=config.data.cache_gigabytes, launch=run.launch)
    scenes = CachedScenes(predictor, cache) if config.reasoner else None
    decision = scenes and DecisionStageTrainer(run, config, scenes, images, unseen)
    held_rows = [
        replace(row, image=path) for path, image in held_images.items() for row in image.rows
    ]
    if decision and trains_decision:
        decision.train_part_grounder()
        decision.add_derived_examples()
    read_scene = (
        (lambda path: scenes.read_scene(held_images[path], trains_decision)) if scenes else None
    )
    held_out = Validator(held_rows, predictor, read_scene)
    is_finetuning = bool(stages) and set(stages) <= set(inherited)
    before = held_out.compute_accuracy() if is_finetuning and held_rows else None
    if scenes and is_finetuning:
        scenes.fill(images, scenes.size)
        if names := (add_legacy_subjects if config.legacy else add_subjects)(scenes, images):
            run.log(f"learning the names {', '.join(names[:8])}{', …' * (len(names) > 8)}")
    if stages:
        validators = {"held-out": held_out, "val": Validator(val, predictor)}
        validators = {name: validator for name, validator in validators.items() if validator.rows}
        trained = [image for image in images if image.examples]
        train_heads(run, config, network, trained, cache, validators, inherited)
    if decision and trains_decision:
        decision.train_reasoner()
    calibration, samples = network.config.calibration, held_out.collect_samples()
    if config.reasoner and not config.legacy:
        calibration = fit_score_threshold(samples, config.data.refusals, calibration)
    else:
        calibration = calibration if is_finetuning else Calibration()
        calibration = fit_calibration(samples, config.data.refusals, calibration, is_finetuning)
    network.heads.config = network.config.with_changes({"calibration": calibration.model_dump()})
    is_correct = [sample.is_correct for sample in samples if sample.is_present]
    after = 100 * sum(is_correct) / len(is_correct) if is_correct else None
    return network, Report(run.output, len(is_correct), before, after)


def _add_rare_words(network: Network, rows: Sequence[Row]) -> None:
    """The training rows' own words are neither corrected nor refused."""
    encoder: Any = network.phrase_encoder
    if (reasoner := network.config.reasoner) and not network.config.legacy:
        corrector = SpellingCorrector(encoder.splitter.is_one_token, reasoner.words)
        counts = Counter(word for row in rows for word in row.phrase.split())
        min_count = 1 + min(4, len(rows) // _ROWS_PER_RARE_WORD)
        rare = (
            w for w, count in counts.items() if count >= min_count and not corrector.is_known(w)
        )
        words = sorted({*reasoner.words, *rare})
        network.heads.config = network.config.with_changes({"reasoner.words": words})


def fit_config_to_data(config: Preset, images: Sequence[LabelledImage]) -> Preset:
    """Add what a model takes from its training rows: anchors, words and attributes."""
    examples = [example for image in images for example in image.examples]
    texts, stages = [example.phrase for example in examples], config.list_stages()
    changes: dict[str, Any] = {"trained": sorted({*config.trained, *stages})}
    if isinstance(config.text, RecurrentConfig) and not config.text.vocabulary:
        mirrored = [mirror_phrase(text) for text in texts if config.data.mirror]
        changes["text.vocabulary"] = build_vocabulary(texts + mirrored, 3)
    if config.ranker and "ranker" in stages and "ranker" not in config.trained:
        attributes = find_frequent_attributes(texts, config.ranker.attribute_count)
        changes["ranker.attributes"] = list(attributes)
        changes["ranker.attribute_weights"] = list(attributes.values())
    boxes = [
        image.make_example("", r.boxes[:1]).boxes
        for image in images
        for r in (image.rows or image.object_rows)
        if r.boxes
    ]
    if not boxes:
        raise InputError("no training row has a box")
    corners = np.concatenate(boxes)
    config = models.with_vocabulary(config) if config.trains_decision_stage else config
    return models.with_anchors(config, corners[:, 2:] - corners[:, :2]).with_changes(changes)


def create_training_network(config: Preset, start: Path | None, device: torch.device) -> Network:
    precision = choose_precision(None, device, config.image.supports_int8)
    source = WeightsSource("published" if start else "pretrained", start, precision == "int8")
    network = Network(config.project(ModelConfig), source)
    if start:
        # Of the modules that this run adds or trains anew, the stored weights are not read.
        stored = model_directory.read_config(start, ModelConfig)
        new: list[str] = [*(set(config.trained) - set(stored.trained))]
        new += ["grounder", "reasoner", "crop_scorer"] * (config.stages == "reasoner")
        skipped = tuple(f"heads.{name}." for name in new)
        model_directory.load_weights(network, start, models.get_stored_weights(network), skipped)
    network.to(device).eval().requires_grad_(False)
    for encoder, encoder_config in network.list_encoders():
        if encoder_config.pretrained_files:  # as in use; the others are saved, so stay in float32
            encoder.set_precision(precision)
    return network


train = Trainer(models.find_model, choose_config, read_rows, train_rows).train
