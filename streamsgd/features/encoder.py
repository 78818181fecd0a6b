"""A table to examples, by a plan and by what is decided of the fields that it does not name."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamsgd.features import loop
from streamsgd.features.columns import Columns
from streamsgd.features.derived import NUMBERS
from streamsgd.features.featurizer import Featurized, Featurizer
from streamsgd.features.plan import Plan, Role, derivations, derived_columns, late_role_of
from streamsgd.features.profile import profile_of_cell
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.names import covers
from streamsgd.formats.records import MAX_FIELDS
from streamsgd.formats.table import Table
from streamsgd.formats.text import is_marker

_USES = {"number": loop.SPARSE, "category": loop.CATEGORY}


class Encoder:
    def __init__(
        self, columns: Columns, plan: Plan, late_roles: dict[str, Role], dense: Sequence[str]
    ) -> None:
        """It adds to `late_roles`. A number is sparse unless it is one of `dense`."""
        self._columns, self._plan, self._late_roles, self._dense = columns, plan, late_roles, dense
        self._featurizer = self._for_known_fields()

    def by_known_fields(self, table: Table) -> Featurized:
        """It changes nothing, so any thread may do this ahead of `encode`."""
        return self._featurizer.apply(unwrapped(table, self._columns))

    def encode(self, table: Table, ahead: Featurized | None = None) -> Featurized:
        found = ahead if ahead and ahead.by is self._featurizer else self.by_known_fields(table)
        if rows := [row for row, fault in found.faults.items() if fault.kind == loop.UNKNOWN_FIELD]:
            table, admitted = self._admit_fields(unwrapped(table, self._columns), rows)
            self._featurizer = self._for_known_fields()
            found = self._featurizer.apply(table)
            found.admitted = admitted
        return found

    @property
    def _room(self) -> int:
        """For more fields. Those that find none are left out."""
        if self._columns.sparse:
            return sys.maxsize
        return max(MAX_FIELDS - len(self._plan.roles) - len(self._late_roles), 0)

    def _for_known_fields(self) -> Featurizer:
        columns, roles = self._columns, self._plan.roles | self._late_roles
        uses = {name: _USES.get(role.kind, loop.IGNORED) for name, role in roles.items()}
        for name, part in derived_columns(roles).items():
            uses[name] = loop.SPARSE if part in NUMBERS else loop.CATEGORY
        uses |= {name: j for j, name in enumerate(self._dense) if uses.get(name) == loop.SPARSE}
        uses[columns.target] = loop.TARGET
        if columns.weight:
            uses[columns.weight] = loop.WEIGHT
        rules = self._plan, columns.weight, bool(self._room), derivations(roles)
        return Featurizer(len(self._dense), uses, *rules)

    def _admit_fields(self, table: Table, in_rows: list[int]) -> tuple[Table, list[int]]:
        """A new field is what its first real value says.

        The table is returned without what came before that, which an earlier batch would have had;
        and with it the row that brought each field.
        """
        known = {*self._plan.roles, *self._late_roles, self._columns.target, self._columns.weight}
        rows, places, fields = table.cells()
        maps = self._plan.maps
        are_new = [not (n is None or n in known or (maps and covers(maps, n))) for n in table.names]
        is_new = np.array(are_new)[fields]
        rows, places, fields = rows[is_new], places[is_new], fields[is_new]
        markers = [~t for t, text in enumerate(table.texts.all) if is_marker(text)]
        real = np.flatnonzero(np.isin(rows, in_rows) & ~np.isin(table.fields[places], markers))
        firsts = real[np.unique(fields[real], return_index=True)[1]].tolist()
        first_rows = np.zeros(len(table.names), np.int64)
        firsts = sorted(firsts, key=lambda k: (rows.item(k), table.names[fields.item(k)]))
        del firsts[self._room :]
        for k in firsts:
            name, cell = table.names[fields[k]] or "", table.cell(places[k])[1]
            found = profile_of_cell(name, cell, bool(self._columns.terms))
            self._late_roles[name] = late_role_of(name, found, self._columns, whole=False)
            first_rows[fields[k]] = rows[k]
        early = rows < first_rows[fields]
        table = replace(table, fields=table.fields.copy(), values=table.values.copy())
        table.fields[places[early]], table.values[places[early]] = fields[early], np.nan
        return table, rows[firsts].tolist()
