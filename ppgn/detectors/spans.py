"""A phrase as OWL-ViT queries, and queries packed so that shared beginnings run once."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from refcore.backbones.features import SPANS

START, END = 49406, 49407
POSITIONS = 16
QUERY_TOKENS = POSITIONS - 2

TokenIds = tuple[int, ...]  # token ids, without START and END


class SpanSplitter:
    """Gives each word three queries: alone, with the word before, and with all before that fit.

    The text encoder reads 14 tokens at most, and this way no word of a longer phrase is lost.
    """

    def __init__(self, tokenizer: Tokenizer, span_count: int) -> None:
        self.tokenizer, self.span_count = tokenizer, span_count
        self.pieces = functools.lru_cache(50_000)(self._split_word)
        self.split = functools.lru_cache(50_000)(self._split_phrase)

    def is_one_token(self, word: str) -> bool:
        return [*map(len, self.pieces(word))] == [1]

    def _split_word(self, word: str) -> list[TokenIds]:
        ids = self.tokenizer.encode(word).ids
        return list(itertools.batched(ids, QUERY_TOKENS))

    def _split_phrase(self, phrase: str, required: tuple[int, ...] = ()) -> list[TokenIds]:
        """The T·SPANS queries of a normalized phrase. Beyond the first `span_count` of each word,
        only the whole phrase and the `required` indices are filled in."""
        queries: list[TokenIds] = []
        previous: TokenIds = ()
        prefix: TokenIds = ()
        for word in (piece for text in phrase.split() for piece in self.pieces(text)):
            prefix = (prefix + word)[-QUERY_TOKENS:]
            queries += [word, (previous + word)[-QUERY_TOKENS:], prefix]
            previous = word
        required = (*required, len(queries) - 1)
        return [
            query if index % SPANS < self.span_count or index in required else ()
            for index, query in enumerate(queries)
        ]


@dataclass
class PrefixTree:
    """Queries as a prefix tree. The encoder is causal, so a token needs only its ancestors."""

    tokens: list[int] = field(default_factory=lambda: [START])
    parents: list[int] = field(default_factory=lambda: [0])
    ends: list[int] = field(default_factory=list)  # the END token of each query, in order
    _children: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, query: TokenIds) -> None:
        node = 0
        for token in (*query, END):
            child = self._children.setdefault((node, token), len(self.tokens))
            if child == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(node)
            node = child
        self.ends.append(node)


def build_prefix_trees(queries: Iterable[TokenIds], capacity: int) -> Iterator[PrefixTree]:
    """Trees of at most `capacity` tokens that hold the queries in order. Sort them first."""
    tree = PrefixTree()
    for query in queries:
        if len(tree.tokens) + len(query) + 1 > capacity:
            yield tree
            tree = PrefixTree()
        tree.add(query)
    yield tree
