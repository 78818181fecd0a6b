"""docs/private-names.md lists the private names of libraries that we use, and no others."""

import ast
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LIBRARIES = {"kafka-python": "kafka", "Numba": "numba", "fastavro": "fastavro"}
PRIVATE = re.compile(r"_[a-z]\w*|numba\.core[\w.]*")


def listed(title: str) -> set[str]:
    section = (ROOT / "docs/private-names.md").read_text().split(f"## {title}\n")[1].split("## ")[0]
    return set(re.findall(r"`(.+?)`", " ".join(re.findall(r"^\|(.+?)\|", section, re.MULTILINE))))


def foreign_names(source: str) -> Iterator[str]:
    """What a module imports, gives as options, or looks up without having defined it."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    on_self = [node for node in attributes if ast.unparse(node.value) == "self"]
    own |= {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    yield from (node.attr for node in attributes if node not in on_self or node.attr not in own)
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *node.module.split("."), *(a.name for a in node.names))
        elif isinstance(node, ast.Dict):
            yield from (str(key.value) for key in node.keys if isinstance(key, ast.Constant))


@pytest.mark.parametrize(("title", "package"), LIBRARIES.items())
def test_the_list_has_the_names_that_are_used(title, package):
    sources = (path.read_text() for path in (ROOT / "streamsgd").rglob("*.py"))
    users = (s for s in sources if re.search(rf"^\s*(from|import) {package}\b", s, re.MULTILINE))
    used = {name for source in users for name in foreign_names(source) if PRIVATE.fullmatch(name)}
    assert used == listed(title)


@pytest.mark.parametrize(("title", "package"), LIBRARIES.items())
def test_the_library_still_has_them(title, package):
    files = Path(find_spec(package).origin).parent.rglob("*.py")
    text = "".join(path.read_text("utf-8") for path in files if "tests" not in path.parts[-4:])
    assert [name for name in listed(title) if not re.search(rf"{re.escape(name)}\b", text)] == []
