"""Parses each distinct phrase once."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from cachetools import LRUCache

from ppgn.inference.spelling import SpellingCorrector, has_quoted_text
from ppgn.modeling.network import Network
from ppgn.modeling.parser import REQUEST
from ppgn.modeling.parts import ParsedPhrase, Parts
from refcore.data.text import normalize_phrase, singularize
from refcore.pipeline.image_pipeline import BatchLimits
from refcore.runtime.devices import inference_context
from refcore.tensors import download

_CACHE_SIZE = 20_000
_CPU_BATCH_SIZE = 64
_QUANTIFIERS = "two three four five six several some many all the both group pair of".split()
# Logits. Strong evidence can outweigh an unknown word, which may be a brand, but not a quotation.
_UNKNOWN_WORD_OFFSET, _QUOTED_TEXT_OFFSET = -3, -6


class PhraseParser:
    def __init__(self, network: Network, limits: BatchLimits, device: torch.device) -> None:
        self.network, self.limits, self.device = network, limits, device
        self.parse_tokens = network.parse_tokens
        self._lock = threading.Lock()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Training calls this after it has changed the vocabulary."""
        self._cache: LRUCache[str, ParsedPhrase] = LRUCache(_CACHE_SIZE)
        self._members: LRUCache[str, ParsedPhrase] = LRUCache(_CACHE_SIZE)
        self._corrector, network, config = None, self.network, self.network.config
        if config.reasoner and not config.legacy:
            encoder: Any = network.phrase_encoder
            names = [*config.reasoner.taught, *(n for head in config.classes for n in head.names)]
            words = {*config.reasoner.words, *(word for name in names for word in name.split())}
            self._corrector = SpellingCorrector(encoder.splitter.is_one_token, words)

    def parse(self, phrases: Sequence[str]) -> list[ParsedPhrase]:
        return self._look_up(self._cache, phrases, self._parse_uncached)

    def parse_as_members(self, phrases: Sequence[str]) -> list[ParsedPhrase]:
        """Every match of "two black cats" is each "black cat"."""

        def parse_members(missing: list[str]) -> list[ParsedPhrase]:
            parsed = self.parse(missing)
            members = list(map(_singularize_subject, parsed))
            changed = [new for new, old in zip(members, parsed, strict=True) if new != old.text]
            reparsed = dict(zip(changed, self.parse(changed), strict=True))
            return list(map(reparsed.get, members, parsed))

        return self._look_up(self._members, phrases, parse_members)

    def mark_quoted_text(self, phrase: ParsedPhrase, raw_text: str) -> ParsedPhrase:
        """The detector cannot read, so it cannot confirm a quotation unless it was fine-tuned to."""
        if self._corrector and " " in raw_text and has_quoted_text(raw_text):
            reasoner = self.network.config.reasoner
            if reasoner and not {phrase.text, phrase.parts.subject} & {*reasoner.taught}:
                return phrase._replace(logit_offset=_QUOTED_TEXT_OFFSET)
        return phrase

    def _look_up(self, cache: Any, phrases: Sequence[str], compute: Any) -> list[ParsedPhrase]:
        if not self.network.config.reasoner:
            return list(map(ParsedPhrase, phrases))
        with self._lock:
            parsed = {phrase: cache.get(phrase) for phrase in phrases}
        if missing := sorted((phrase for phrase in parsed if not parsed[phrase]), key=len):
            computed = dict(zip(missing, compute(missing), strict=True))
            parsed |= computed
            with self._lock:
                cache.update(computed)
        return [parsed[phrase] for phrase in phrases]

    def _parse_uncached(self, phrases: list[str]) -> list[ParsedPhrase]:
        """A request ("where is the") is removed, so that no later stage depends on its wording."""
        if corrector := self._corrector:
            phrases = [" ".join(map(corrector.correct_word, text.split())) for text in phrases]
        parsed = self._run_parser(phrases, [""] * len(phrases))
        requests = {}
        for index, (phrase, roles) in enumerate(parsed):
            words = list(zip(phrase.text.split(), roles, strict=True))
            kept = [word for word, role in words if role != REQUEST]
            if len(kept) < len(words) and any(
                word.isascii() and word not in ("a", "an", "the") for word in kept
            ):
                request = " ".join(word for word, role in words if role == REQUEST)
                requests[index] = normalize_phrase(" ".join(kept)), request
        if requests:
            reparsed = self._run_parser(*zip(*requests.values(), strict=True))
            for index, result in zip(requests, reparsed, strict=True):
                parsed[index] = result
        return [self._mark_unknown_words(phrase) for phrase, _ in parsed]

    def _run_parser(
        self, phrases: Sequence[str], requests: Sequence[str]
    ) -> list[tuple[ParsedPhrase, list[int]]]:
        """Each with the role of each word."""
        assert self.network.detector
        size = self.limits.phrase_count if self.limits.padded else _CPU_BATCH_SIZE
        rows: list[tuple[list[int], list[int]]] = []
        for batch in itertools.batched(phrases, size):
            with inference_context(self.device):
                tokens = self.network.detector.tokenize_words(
                    self.limits.pad(batch), self.limits.word_multiple
                )
                roles, fields = download(self.parse_tokens(tokens))
            rows += zip(roles[: len(batch)].tolist(), fields.tolist(), strict=False)
        results = []
        for text, request, (token_roles, token_fields) in zip(phrases, requests, rows, strict=True):
            words = text.split()
            lengths = map(len, map(self.network.phrase_encoder.tokenize, words))
            *starts, length = itertools.accumulate(lengths, initial=0)
            word_roles = [token_roles[start] for start in starts]
            parts = Parts.from_roles(request, words, word_roles)
            phrase = ParsedPhrase(text, parts, tuple(token_roles[:length]), tuple(token_fields))
            results.append((phrase, word_roles))
        return results

    def _mark_unknown_words(self, phrase: ParsedPhrase) -> ParsedPhrase:
        """The detector matches a meaningless word to whatever is salient."""
        parts = (phrase.parts.subject or phrase.text), phrase.parts.landmark
        nouns = (part.split()[-1] for part in parts if part)
        corrector = self._corrector
        if corrector and not all(corrector.is_known(n) or corrector.is_compound(n) for n in nouns):
            return phrase._replace(logit_offset=_UNKNOWN_WORD_OFFSET)
        return phrase


def _singularize_subject(phrase: ParsedPhrase) -> str:
    words, (*_, noun) = phrase.text.split(), phrase.parts.subject.split() or [""]
    while len(words) > 1 and words[0] in _QUANTIFIERS:
        del words[0]
    return " ".join(singularize(word) if word == noun else word for word in words)
