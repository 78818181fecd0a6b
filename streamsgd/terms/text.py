"""The text that names terms, such as `curve(km) + km*zone + hour(placed_at) + words(note)`."""

import json
import re
from typing import NamedTuple

from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.learning.terms import Terms

AUTO, LINEAR = "auto", "linear"
MOST_AXES = 4
_DERIVED = ("hour", "weekday", "season", "words", "items")
_BARE = r"[\w.\-]+"
_TOKEN = re.compile(rf'"(?:[^"\\]|\\.)*"|{_BARE}|\S')
_CALL = re.compile(rf"({'|'.join(_DERIVED)})\((.*)\)", re.DOTALL)


class Written(NamedTuple):
    columns: tuple[str, ...]
    is_curve: bool = False


def parsed(text: str) -> tuple[Written, ...]:
    """Each term once. "auto" and "linear" name none."""
    if text.strip() in (AUTO, LINEAR):
        return ()
    words = _Words(text)
    terms = [words.term()]
    while words.skip("+"):
        terms.append(words.term())
    words.expect("", '"+" or "*"')
    curves = [term for term in terms if term.is_curve]
    return tuple({frozenset(term.columns): term for term in terms + curves}.values())


def columns_in(text: str) -> list[str]:
    """As the model names them: `hour(f)` for the hour of the field `f`."""
    return list(dict.fromkeys(column for term in parsed(text) for column in term.columns))


def text_of(terms: Terms) -> str:
    """A plain column of categories goes without saying, beside any other term."""
    parts, implied = list[str](), list[str]()
    for term in terms.terms:
        column, part = term.axes[0].column, "*".join(_spelled(a.column) for a in term.axes)
        if len(term.axes) > 1 or column in terms.cycles:
            parts.append(part)
        elif not term.labels:
            parts.append(f"curve({part})")
        else:
            (parts if _CALL.fullmatch(column) else implied).append(part)
    listed = {term.axes[0].column for term in terms.terms}
    parts += [_spelled(bag) for bag in terms.bags if bag not in listed]  # no label is frequent
    return " + ".join(parts or implied) or LINEAR


def _spelled(column: str) -> str:
    call = _CALL.fullmatch(column)
    name = call[2] if call else column
    if not re.fullmatch(_BARE, name) or name in (AUTO, LINEAR):
        name = json.dumps(name, ensure_ascii=not name.isprintable())
    return f"{call[1]}({name})" if call else name


class _Words:
    """A recursive descent parser."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._tokens = [(m[0], m.start()) for m in _TOKEN.finditer(text)] + [("", len(text))] * 2

    def term(self) -> Written:
        if self._function() == "curve":
            self._at += 2
            column = self._column()
            self.expect(")", '")"')
            if self._peek() == "*":
                raise self._mistake('a cross is of columns, as in "a*b", and bends by itself')
            return Written((column,), is_curve=True)
        columns = [self._column()]
        while self.skip("*"):
            if (column := self._column()) in columns:
                raise self._mistake(f"{quoted(column)} is crossed with itself. Use curve()")
            columns.append(column)
        if len(columns) > MOST_AXES:
            raise self._mistake(f"a cross can have {MOST_AXES} columns, not {len(columns)}")
        return Written(tuple(columns))

    def skip(self, token: str) -> bool:
        is_next = self._peek() == token
        self._at += is_next
        return is_next

    def expect(self, token: str, expected: str) -> None:
        if not self.skip(token):
            raise self._unexpected(expected)

    def _column(self) -> str:
        if not (function := self._function()):
            return self._name()
        if function == "curve":
            raise self._mistake("curve() is a term by itself")
        if function not in _DERIVED:
            known = suggestion(function, ("curve", *_DERIVED))
            raise self._mistake(f"there is no function {quoted(function)}. {known}")
        self._at += 2
        name = self._name()
        self.expect(")", '")"')
        return f"{function}({name})"

    def _name(self) -> str:
        if (name := self._peek()) in (AUTO, LINEAR):
            raise self._mistake(
                f"{name} can only be the whole text. To add to the chosen terms, copy them from "
                "the report. A column of that name goes in double quotes"
            )
        if not re.fullmatch(_BARE, name):
            try:
                name = str(json.loads(name, strict=False))
            except ValueError:
                raise self._unexpected("a column") from None
        self._at += 1
        return name

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead][0]

    def _function(self) -> str:
        return self._peek() if self._peek(1) == "(" else ""

    def _unexpected(self, expected: str) -> UsageError:
        if not (found := self._peek()):
            return self._mistake(f"{expected} is missing at the end")
        advice = "A name with spaces or signs goes in double quotes"
        return self._mistake(f"expected {expected}, not {quoted(found)}. {advice}")

    def _mistake(self, what: str) -> UsageError:
        end = self._tokens[self._at][1] + len(self._peek())
        near = quoted(self._text[max(end - 40, 0) : end])
        return UsageError(f"In the terms, at {near}: {what}{'.' * (what[-1] not in '.?')}")
