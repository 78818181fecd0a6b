"""A table to examples: each row is to be learned, rejected with a reason, or skipped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from streamsgd.compiled import Flags, Floats, Ints
from streamsgd.errors import quoted
from streamsgd.features.cells import Numbers, as_categories
from streamsgd.features.columns import Columns
from streamsgd.features.plan import Plan, Role, label_key, role_of
from streamsgd.features.profile import Profile, profile
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.fields import MAX_FIELDS
from streamsgd.formats.table import Table
from streamsgd.learning.examples import ABSENT, Examples
from streamsgd.sources.cells import is_missing

NO_FEATURES = "the message has the target and no feature"
_ABSURD_NUMBER = Profile(present=1, numbers=1)


@dataclass(frozen=True)
class Encoded:
    examples: Examples
    rows: Ints  # the table's row of each example
    rejected: Mapping[int, str]  # by the table's row; all other rows are skipped


@dataclass
class Encoder:
    columns: Columns
    plan: Plan
    late_roles: dict[str, Role]  # of columns that the plan never saw; `encode` adds to it

    def encode(self, table: Table, order: Sequence[str] = ()) -> Encoded:
        """`order` is how the learner has the numbers; following it saves a copy."""
        table = unwrapped(table, self.columns)
        roles = self.plan.roles
        strays = [s for s in table.strays if s.column in roles and roles[s.column].kind == "number"]
        found = table.columns(strays_apart={stray.column for stray in strays})
        target, target_faults = self._target(found.pop(self.columns.target, None), table.rows)
        weight, weight_faults = self._weight(found, table.rows)
        is_labelled = ~np.isnan(target)
        is_labelled[list(target_faults)] = True
        is_labelled[[*table.skipped, *table.faults]] = False
        kinds, crowded = self._kinds(found, is_labelled)

        rank = {name: place for place, name in enumerate(order)}
        names = [name for name, kind in kinds.items() if kind == "number"]
        names.sort(key=lambda name: (rank.get(name, len(rank)), name))
        numbers = Numbers([found[name] for name in names], table.rows, strays)
        categories = {n: as_categories(found[n]) for n, k in kinds.items() if k == "category"}
        is_bare = numbers.present == 0
        for _, codes in categories.values():
            is_bare &= codes == ABSENT

        faults = dict.fromkeys(np.flatnonzero(is_bare & is_labelled).tolist(), NO_FEATURES)
        faults |= numbers.faults | crowded | weight_faults | target_faults
        rejected = {row: fault for row, fault in faults.items() if is_labelled[row]}
        is_labelled[list(rejected)] = False
        is_labelled &= weight > 0
        rows = np.flatnonzero(is_labelled)
        present = numbers.present if len(rows) == table.rows else numbers.present[rows]
        complete = bool(present.min(initial=len(names)) == len(names))
        examples = Examples(names, numbers.matrix, target, weight, categories, complete)
        examples = examples if len(rows) == table.rows else examples[rows]
        return Encoded(examples, rows, dict(sorted({**rejected, **table.faults}.items())))

    def _kinds(
        self, found: dict[str, pl.Series], is_labelled: Flags
    ) -> tuple[dict[str, str], dict[int, str]]:
        """What each column is. One that appears late is what its first real value says."""
        roles, late = self.plan.roles, self.late_roles
        firsts = []
        for name in found.keys() - roles.keys() - late.keys():
            if len(rows := np.flatnonzero(_has_value(found[name]) & is_labelled)):
                firsts.append((rows.item(0), name))
                # As if they had come in an earlier batch, when the column did not count yet.
                found[name] = found[name].clone().scatter(np.arange(rows[0]), None)
        crowded: dict[int, str] = {}
        for row, name in sorted(firsts):
            if len(roles) + len(late) >= MAX_FIELDS:
                fault = f"the model has its limit of {MAX_FIELDS:,} fields"
                crowded |= dict.fromkeys(np.flatnonzero(_has_value(found[name])).tolist(), fault)
            else:
                first = profile([found[name].slice(row, 1).to_frame()]).get(name, _ABSURD_NUMBER)
                late[name] = role_of(name, first, self.columns, whole=False)
        known = {name: roles.get(name) or late.get(name) for name in found}
        return {name: role.kind for name, role in known.items() if role}, crowded

    def _target(self, column: pl.Series | None, rows: int) -> tuple[Floats, dict[int, str]]:
        name = quoted(self.columns.target)
        if column is None:
            return np.full(rows, np.nan), {}
        if self.plan.labels:
            return _classes(column, self.plan.labels)
        numbers = Numbers([column], rows)
        target, faults = numbers.matrix.reshape(rows), numbers.faults
        if self.plan.loss == "poisson":
            for row in np.flatnonzero(target < 0).tolist():
                faults[row] = f"{name} is {target[row]:g}, and a count can't be negative"
        return target, faults

    def _weight(self, found: dict[str, pl.Series], rows: int) -> tuple[Floats, dict[int, str]]:
        name = self.columns.weight
        if name is None:
            return np.ones(rows), {}
        numbers = Numbers([found.pop(name, pl.Series(name, np.full(rows, np.nan)))], rows)
        weight = numbers.matrix.reshape(rows)
        fault = f"the weight {quoted(name)} is missing or negative"
        return weight, dict.fromkeys(
            np.flatnonzero(~(weight >= 0)).tolist(), fault
        ) | numbers.faults


def _has_value(column: pl.Series) -> Flags:
    if column.dtype != pl.String:
        return np.asarray(~np.isnan(column.cast(pl.Float64).to_numpy()))
    return (~is_missing(column.str.strip_chars())).fill_null(False).to_numpy()


def _classes(column: pl.Series, labels: tuple[str, str]) -> tuple[Floats, dict[int, str]]:
    found = as_categories(column)
    classes = {label_key(labels[0]): 0.0, label_key(labels[1]): 1.0, "nan": np.nan}
    values = [classes.get(label_key(label), -1.0) for label in found.labels]
    target = np.array([*values, np.nan])[found.codes]
    known = f"neither {quoted(labels[0])} nor {quoted(labels[1])}"
    return target, {
        row: f"{quoted(column.name)} is {quoted(found.labels[found.codes[row]])}, {known}"
        for row in np.flatnonzero(target < 0).tolist()
    }
