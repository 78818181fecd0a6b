"""The classes of a target that has more than two. Each partition meets them for itself."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from streamsgd.errors import quoted
from streamsgd.features import loop
from streamsgd.features.columns import Columns
from streamsgd.features.featurizer import Fault, Featurized, label_at
from streamsgd.features.plan import FIRST_TEXT_ID, class_id, label_key
from streamsgd.features.profile import MOST_CLASSES
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.table import Table


def admitted(found: Featurized, table: Table, classes: list[str], columns: Columns) -> Featurized:
    """Add the new labels to `classes`. Rows whose class finds no room there become faults."""
    target = found.examples.target
    new = np.flatnonzero(~np.isin(target, [*map(class_id, classes)]))
    if not len(new):
        return found
    table, ids = unwrapped(table, columns), target[new]
    places = table.places(columns.target)[found.rows]
    for first in np.sort(np.unique(ids, return_index=True)[1])[: MOST_CLASSES - len(classes)]:
        classes.append(label_at(table, places[new[first]]))
    is_kept = np.isin(target, [*map(class_id, classes)])
    faults = {
        row: Fault(
            loop.BAD_TARGET,
            f"{quoted(columns.target)} is {quoted(label_at(table, place))}, a new class, and the "
            f"model has its limit of {MOST_CLASSES}",
        )
        for row, place in zip(found.rows[~is_kept].tolist(), places[~is_kept], strict=True)
    }
    examples, rows = found.examples.only(is_kept), found.rows[is_kept]
    return replace(found, examples=examples, rows=rows, faults=found.faults | faults)


def in_order(labels: Iterable[str], ids: Iterable[float]) -> dict[str, int]:
    """The label of each id, with its place among them: numbers by size, then text by alphabet.

    Of several spellings, the first counts.
    """
    spellings = {class_id(label): label for label in reversed([*labels])}
    places = {spellings[known]: place for place, known in enumerate(ids)}
    return {label: places[label] for label in sorted(places, key=_rank)}


def _rank(label: str) -> tuple[float, str]:
    return min(class_id(label), FIRST_TEXT_ID), label_key(label)
