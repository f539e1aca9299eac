"""Phrase normalization, left/right mirroring and noun inflection."""

import re
import unicodedata

from refcore import limits
from refcore.errors import InputError

# A short code keeps its sign, since "a+" and "a-", or "cd4+" and "cd4-", are different classes.
_WORD = re.compile(r"(?:[a-z]{1,2}|[a-z]{1,4}\d+[a-z]?)[+#-]{1,2}(?!\S)|[^\W_]+(?:'[^\W_]+)*")
_APOSTROPHE = re.compile(r"[‘’ʼ`]| ' (?=s\b)")
_DIRECTION = re.compile(
    r"\b(top|bottom|upper|lower|far|front|back)?(left|right)(most|side|hand)?\b"
)
_OPPOSITE = {"left": "right", "right": "left"}
# "right next to" and "left over" are not directions.
_NON_DIRECTIONAL = re.compile(
    r"right (next|behind|beside|above|below|under|before|after|in front|here|there)\b|left over\b"
)

SPATIAL_WORDS = frozenset(
    """left right leftmost rightmost top bottom middle center centre front back behind upper lower
    above below under beneath underneath near nearest nearer close closest closer far farthest
    furthest farther next beside between corner side edge foreground background first second third
    fourth last 1st 2nd 3rd 4th row up down""".split()
)
FUNCTION_WORDS = frozenset(
    """a an the of in on at to from with without and or but by for is are was be has have that this
    these those it its his her their he she they you we us me i who which what not no one ones most
    very just only all any some other out off over into as than can see there here w""".split()
)

# Not `inflect`: it takes 0.9 s to import, and singularizes "bus" to "bu" and "glasses" to "glass".
_IRREGULAR_PLURALS = {
    "person": "people", "man": "men", "woman": "women", "child": "children", "foot": "feet",
    "tooth": "teeth", "goose": "geese", "mouse": "mice", "ox": "oxen", "life": "lives",
    **{f"{stem}man": f"{stem}men" for stem in "police fire fisher snow gentle business camera bats sales post horse".split()},
    **{f"{stem}woman": f"{stem}women" for stem in "police business".split()},
    **{f"{stem}knife": f"{stem}knives" for stem in ("", "pen", "pocket")},
    **{f"{stem}f": f"{stem}ves" for stem in "cal wol hal el shel bookshel scar headscar lea loa hoo thie".split()},
    **{noun: f"{noun}es" for noun in "tomato potato mango hero superhero volcano mosquito domino torpedo buffalo".split()},
    **{noun: f"{noun}es" for noun in "lens canvas iris atlas gas thermos mantis rhinoceros trellis".split()},
}  # fmt: skip
_IRREGULAR_SINGULARS = {plural: singular for singular, plural in _IRREGULAR_PLURALS.items()} | {
    "cacti": "cactus"
}
# Their plurals end as those of "puppy", "cactus", "bench", "box" and "potato" do.
_NOUNS_ENDING_IN_E = re.compile(
    r"""(neck|bow|hair|boo|swee)?tie|(mag|pot)?pie|(hood|cook|brown|smooth|mov|self|bean|vegg|zomb
    |coll|goal|bird|ones|calor|scrunch|prair|barb|rook|hipp|gen)ie|(f|m|exc|ab)?use
    |(mo?ust|head)?ache|(qu|n)iche|brioche|(pick)?axe|\w*shoe|(can|t|h|ob|al|d)oe|mousse""",
    re.VERBOSE,
)
_PLURAL_ONLY = frozenset(
    "glasses sunglasses goggles scissors pliers pants jeans shorts trousers skis stairs headphones".split()
)
_UNCOUNTABLE = frozenset(
    """hair sheep deer fish bread rice meat cheese broccoli coffee food grass sand dirt mud ground
    snow ice water sky sun smoke text""".split()
)


def normalize_phrase(phrase: object) -> str:
    """Lowercase, collapse whitespace, and drop accents, punctuation, emoji and leading articles."""
    if not isinstance(phrase, str):
        raise InputError(f"the phrase must be text, not {type(phrase).__name__}")
    if len(phrase) > limits.PHRASE_CHARACTERS:
        raise InputError(
            f"the phrase has {len(phrase):,} characters; the limit is {limits.PHRASE_CHARACTERS:,}"
        )
    if not phrase.isascii():
        if surrogate := re.search("[\ud800-\udfff]", phrase):
            raise InputError(
                f"the phrase contains the lone surrogate {surrogate[0]!a}; encode it as valid UTF-8"
            )
        decomposed = unicodedata.normalize("NFKD", phrase)
        phrase = "".join(c for c in decomposed if not unicodedata.category(c).startswith("M"))
    words = _WORD.findall(_APOSTROPHE.sub("'", phrase.casefold()))
    if not words:
        raise InputError("the phrase is empty: it has no words")
    if not (text := "".join(words)).isascii() and not re.search("[a-z]", text):
        raise InputError(
            f"the phrase has no English, the only language that the models support: {phrase[:40]!r}"
        )
    if len(words) > limits.PHRASE_WORDS:
        raise InputError(f"the phrase has {len(words):,} words; the limit is {limits.PHRASE_WORDS}")
    # A leading article raises OWL-ViT's logits by about 2, regardless of the image.
    while len(words) > 1 and words[0] in ("a", "an", "the"):
        del words[0]
    return " ".join(words)


def mirror_phrase(phrase: str) -> str:
    """Swap left and right in a normalized phrase, to match a horizontally flipped image."""

    def swap_direction(match: re.Match[str]) -> str:
        starts_clause = not phrase[: match.start()].endswith(("on ", "the ", "to ", "far "))
        if starts_clause and _NON_DIRECTIONAL.match(phrase, match.start()):
            return match[0]
        return f"{match[1] or ''}{_OPPOSITE[match[2]]}{match[3] or ''}"

    return _DIRECTION.sub(swap_direction, phrase)


def strip_spatial_words(phrase: str) -> str:
    """For a normalized phrase: "left man in red" gives "man in red". The result may be empty."""
    words = [word for word in phrase.split() if word not in SPATIAL_WORDS]
    content_indices = [index for index, word in enumerate(words) if word not in FUNCTION_WORDS]
    return " ".join(words[content_indices[0] : content_indices[-1] + 1]) if content_indices else ""


def is_spatial(phrase: str) -> bool:
    """Whether a normalized phrase contains one of `SPATIAL_WORDS`."""
    return not SPATIAL_WORDS.isdisjoint(phrase.split())


def is_plural(name: str) -> bool:
    noun = name.split()[-1]
    return noun in _IRREGULAR_SINGULARS or (
        noun.endswith("s") and not noun.endswith(("ss", "us")) and noun not in _IRREGULAR_PLURALS
    )


def pluralize(name: str) -> str | None:
    """None if `name` is uncountable or already plural."""
    *modifiers, noun = name.split()
    if is_plural(noun) or noun in _UNCOUNTABLE:
        return None
    regular = re.sub(r"(?<=[^aeiou])y$", "ie", re.sub(r"(s|x|ch|sh)$", r"\1e", noun)) + "s"
    return " ".join([*modifiers, _IRREGULAR_PLURALS.get(noun, regular)])


def singularize(word: str) -> str:
    if word in _IRREGULAR_SINGULARS:
        return _IRREGULAR_SINGULARS[word]
    # Of the short words, only abbreviations such as "tvs" are plurals; "has" and "yes" are not.
    is_short = len(word) < 4 and not re.fullmatch("[^aeiouy]{2}s", word)
    if not is_plural(word) or word in _PLURAL_ONLY or is_short:
        return word
    if _NOUNS_ENDING_IN_E.fullmatch(word[:-1]):
        return word[:-1]
    if word.endswith("ies"):
        return f"{word[:-3]}y"
    return re.sub(r"(ss|ch|sh|x|o|[^aeiou]us)es$|s$", r"\1", word)
