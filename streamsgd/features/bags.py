"""The words of a text and the items of a list, and whether a column holds either."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from operator import add
from unicodedata import category, normalize

import orjson

from streamsgd.formats.lists import MOST_ITEMS, is_list, items_in, list_cell
from streamsgd.formats.text import label_of

MOST_CHARACTERS, MOST_WORDS = 4000, 256  # of one text
_LONGEST_WORD = 64
_LONGEST_CODE = 3  # a longer word with a digit is one of endlessly many, and all are "#"
# Thai, Lao, Burmese, Khmer, Japanese and Chinese, which put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]+"
)
_FEWEST_WORDS = 1.75  # on average; names of towns or products are mostly one
_BRACKETS = ("[]", "{}")


class _Spacing(dict[int, str]):
    """Letters, their marks and digits make words. A symbol, such as an emoji, is one by itself."""

    def __missing__(self, code: int) -> str:
        kind = category(letter := chr(code))
        self[code] = letter if kind[0] in "LMN" else f" {letter} " if kind == "So" else " "
        return self[code]


_SPACING = _Spacing()


def words(text: str) -> list[str]:
    """Each once, as they come."""
    text = normalize("NFKC", text[:MOST_CHARACTERS]).casefold().translate(_SPACING)
    if not text.isascii():
        text = _UNSPACED.sub(_ones_and_pairs, text)
    found = {
        word[:_LONGEST_WORD]
        if word.isalpha() or len(word) <= _LONGEST_CODE or not any(map(str.isdigit, word))
        else "#": None
        for word in text.split()
    }
    return [*found][:MOST_WORDS]


def _ones_and_pairs(run: re.Match[str]) -> str:
    letters = run[0]
    return "".join(
        f" {pair[0]} {pair} " for pair in map(add, letters, letters[1:] + " ", strict=True)
    )


def items(text: str) -> list[str]:
    """Each once. Text that is no list is one item."""
    found = items_in(text) if is_list(text) else _written_items(text)
    return [*filter(None, dict.fromkeys(map(label_of, found)))]


def _written_items(text: str) -> list[str]:
    """As a file has a list: in JSON, or as Python or PostgreSQL print one."""
    if not is_bracketed(text):
        return [text]
    with suppress(orjson.JSONDecodeError):
        return items_in(list_cell(orjson.loads(text)))
    return [item.strip(" \"'") for item in re.split(",|' '", text[1:-1])[:MOST_ITEMS]]


def is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in _BRACKETS


def is_prose(texts: Sequence[str]) -> bool:
    """Whether they have several words each, and some of those tell one kind of text from another.

    An id has no words, words of its own, or the same ones as every other.
    """
    bags = {text: words(text) for text in texts}
    counts = Counter(word for text in texts for word in bags[text] if _is_lexical(word))
    telling = {word for word, count in counts.items() if 1 < count < len(texts)}
    told = sum(not telling.isdisjoint(bags[text]) for text in texts)
    return told > len(texts) / 10 and sum(map(len, bags.values())) >= _FEWEST_WORDS * len(bags)


def is_sentence(text: str) -> bool:
    """For a field of which there is just this one value to go by."""
    return sum(map(_is_lexical, words(text))) > 2 and (" " in text or not text.isascii())


def _is_lexical(word: str) -> bool:
    return word[0].isalpha() and not any(map(str.isdigit, word))


def are_names(texts: Sequence[str]) -> bool:
    """Whether many of them come twice, as names and titles do. Stock phrases are few."""
    return [*Counter(texts).values()].count(2) >= len(texts) / 100 + 1
