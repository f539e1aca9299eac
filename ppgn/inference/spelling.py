"""Corrects obvious typos, and finds text that the model cannot verify."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

from ppgn.modeling.colours import COLOUR_SPELLINGS
from ppgn.modeling.taxonomy import read_taxonomy
from refcore.data.text import SPATIAL_WORDS, pluralize, singularize

_CACHE_SIZE = 20_000  # words
_MIN_CORRECTED_LENGTH, _LONG_WORD_LENGTH, _MIN_PART_LENGTH = 4, 6, 3
# A quotation within the phrase, or a verb that introduces one.
_QUOTED_TEXT = re.compile(
    r"""\w\W*\s["“‘'«][^"”’'»]+["”’'»](?!\w)|^\W*["“«][^"”»]+["”»]\s+\w"""
    r"|\w\s+(says|saying|reads)\s+\w|\bwith the (text|words?)\s+\w",
    re.IGNORECASE,
)


def has_quoted_text(raw_text: str) -> bool:
    """Whether the phrase depends on reading text in the image."""
    return bool(_QUOTED_TEXT.search(raw_text))


class SpellingCorrector:
    def __init__(self, is_one_token: Callable[[str], bool], extra_words: Collection[str]) -> None:
        """The tokenizer knows common words, so the dictionary is loaded only for a rare one."""
        self.is_one_token, self.extra_words = is_one_token, extra_words
        self.is_known = functools.lru_cache(_CACHE_SIZE)(self._is_known)
        self.correct_word = functools.lru_cache(_CACHE_SIZE)(self._correct_word)

    def _is_known(self, word: str) -> bool:
        word = word.removesuffix("'s")
        if not (word.isascii() and word.isalpha()) or self.is_one_token(word):
            return True
        forms = {word, singularize(word)}
        return any(map(self._is_target, forms)) or bool(_load_dictionary().known(forms))

    def is_compound(self, word: str) -> bool:
        """Whether it is two common words without a space: "tanktop"."""
        splits = range(_MIN_PART_LENGTH, len(word) - _MIN_PART_LENGTH + 1)
        return any(self._is_common(word[:i]) and self._is_common(word[i:]) for i in splits)

    def _correct_word(self, word: str) -> str:
        """An unknown word becomes a name, colour or position that is one edit away. A long one may
        also become any common word."""
        if len(word) < _MIN_CORRECTED_LENGTH or self.is_known(word):
            return word
        edits = sorted(_load_dictionary().edit_distance_1(word))
        candidates = list(filter(self._is_target, edits))
        if not candidates and len(word) >= _LONG_WORD_LENGTH and not self.is_compound(word):
            candidates = list(filter(self._is_common, edits))
        return max(candidates, key=_load_dictionary().word_usage_frequency, default=word)

    def _is_target(self, word: str) -> bool:
        return word in self.extra_words or word in _list_targets()

    def _is_common(self, word: str) -> bool:
        return word in _load_dictionary() and self.is_one_token(word)


@functools.cache
def _load_dictionary() -> Any:
    from spellchecker import SpellChecker

    return SpellChecker()


@functools.cache
def _list_targets() -> frozenset[str]:
    nouns = {word for name in read_taxonomy().indices for word in name.split()}
    plurals = filter(None, map(pluralize, nouns))
    return frozenset([*nouns, *plurals, *COLOUR_SPELLINGS, *SPATIAL_WORDS])
