"""Client property files, as the Java client and librdkafka read them."""

import re
from collections.abc import Iterator
from pathlib import Path

from streamsgd.errors import UsageError

_ENTRY = re.compile(r"([\w.\-]+)\s*[=:]\s*(.*)", re.DOTALL)
# librdkafka knows no escapes or continued lines, and its paths may be those of Windows.
_LITERAL = re.compile(r"([\w.\-]+\.location|sasl\.password)\s*[=:]\s*(?!\\$)\S")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"} | {c: c for c in "\\:=#! "}
_JAAS_OPTION = re.compile(r"""(\w+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;]+))""")


def read_properties(file: Path) -> dict[str, str]:
    """The file's properties. No error quotes a line, which could hold a secret."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not a text file of Kafka client properties.") from None
    properties = {}
    for number, line in _joined_lines(text):
        entry = _ENTRY.fullmatch(line)
        if entry is None:
            raise UsageError(f"{file} line {number} is not of the form name=value.")
        name, value = entry.groups()
        properties[name] = value if _LITERAL.match(line) else _ESCAPE.sub(_unescaped, value)
    return properties


def jaas_options(entry: str) -> dict[str, str]:
    """The options of a `sasl.jaas.config` entry, such as `username` and `password`."""
    return {
        name: re.sub(r"\\(.)", r"\1", "".join(spellings))
        for name, *spellings in _JAAS_OPTION.findall(entry)
    }


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each entry with its line number. A backslash at the end of a line continues it."""
    entry = ""
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        line = line.strip()
        if not entry and line.startswith(("#", "!")):
            continue
        entry += line
        if (len(entry) - len(entry.rstrip("\\"))) % 2 and not _LITERAL.match(entry):
            entry = entry[:-1]
        elif entry:
            yield number, entry
            entry = ""


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) == 5 else _ESCAPED.get(code, escape[0])
