"""A batch of messages to a table.

Each row depends on its own message alone, never on its neighbours or on earlier batches. What
the decoder remembers only decides which messages Polars can take and which are decoded singly.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.encoding import connect
from streamsgd.encoding.avro.registry import Registry
from streamsgd.encoding.fields import UnreadableError, flatten, parse_object
from streamsgd.encoding.lines import UNFIT, Lines
from streamsgd.encoding.messages import TOMBSTONE, Messages
from streamsgd.encoding.shape import Shape
from streamsgd.encoding.table import Fields, Table, assemble, frame_of

REGISTRY_PREFIX_BYTES = 5  # a zero byte and the schema's id
_TOLERATED_MISFITS = 0.02  # the share of a batch that is cheaper to decode singly than to re-parse
_SAMPLED_MISFITS = 32


class Decoder:
    """Safe to call from several threads."""

    def __init__(self, registry: Registry | None = None) -> None:
        self._registry = registry
        self._shapes: dict[bytes, Shape] = {}  # by Connect wrapper; bare messages under b""

    def decode(self, messages: Messages) -> Table:
        batch = _Batch(_without_registry_prefix(messages))
        rows = np.flatnonzero(messages.lengths != TOMBSTONE)
        batch.skipped.extend(np.flatnonzero(messages.lengths == TOMBSTONE).tolist())
        while len(rows) and (wrapper := connect.Wrapper.of(batch.messages.value(rows[0]) or b"")):
            wrapped = wrapper.wraps(batch.messages[rows])
            if not wrapped[0]:
                break
            self._decode_rows(batch, rows[wrapped], wrapper)
            rows = rows[~wrapped]
        if len(rows):
            self._decode_rows(batch, rows, None)
        return batch.table()

    def _decode_rows(self, batch: "_Batch", rows: Ints, wrapper: connect.Wrapper | None) -> None:
        bodies = batch.messages if len(rows) == len(batch.messages) else batch.messages[rows]
        prefix = wrapper.prefix if wrapper else b""
        if wrapper:
            lengths = bodies.lengths - len(prefix) - len(b"}")
            bodies = replace(bodies, starts=bodies.starts + len(prefix), lengths=lengths)
        lines = Lines(bodies)
        frame, misfits = self._parse(lines, prefix)
        try:
            batch.parts.append((rows, wrapper.with_decimals(frame) if wrapper else frame))
        except UnreadableError:
            misfits = np.arange(len(rows))
        for misfit in misfits.tolist():
            # A line has its lists emptied, so the batch may have read a message that is invalid
            # inside one. Decoded singly, it has to mean the same.
            fit = lines.counts[misfit] != UNFIT
            line = prefix + lines.line(misfit) + b"}" * bool(wrapper) if fit else None
            batch.decode_singly(rows.item(misfit), line)

    def _parse(self, lines: Lines, prefix: bytes) -> tuple[pl.DataFrame, Ints]:
        shape = self._shapes.get(prefix) or Shape({})
        frame, misfits = shape.parse(lines)
        readable = misfits[lines.counts[misfits] != UNFIT]
        if len(readable) <= _TOLERATED_MISFITS * len(lines.counts):
            return frame, misfits
        sample = readable[:: -(-len(readable) // _SAMPLED_MISFITS)]
        extended = shape.extended(_objects(lines, sample))
        if extended is shape:
            return frame, misfits
        self._shapes = {b"": self._shapes.get(b"", Shape({})), prefix: extended}
        return extended.parse(lines)


class _Batch:
    """Collects the rows of one table, whichever way each was decoded."""

    def __init__(self, messages: Messages) -> None:
        self.messages = messages
        self.parts: list[tuple[Ints, pl.DataFrame]] = []
        self.skipped: list[int] = []
        self._singles: dict[int, Fields] = {}
        self._faults: dict[int, str] = {}

    def decode_singly(self, row: int, line: bytes | None) -> None:
        try:
            message = _parse_either(self.messages.value(row) or b"", line)
            wrapped = connect.is_wrapped(message)
            fields = connect.payload_fields(message) if wrapped else flatten(message)
        except UnreadableError as error:
            self._faults[row] = str(error)
            return
        if fields is None:
            self.skipped.append(row)
        self._singles[row] = fields or {}

    def table(self) -> Table:
        singles = np.array(list(self._singles), np.int64), frame_of(list(self._singles.values()))
        frame = assemble([*self.parts, singles], len(self.messages))
        return Table(frame, len(self.messages), self._faults, self.skipped)


def _parse_either(value: bytes, line: bytes | None) -> dict[str, Any]:
    try:
        return parse_object(value)
    except UnreadableError:
        if line and b"[" in value:
            with suppress(UnreadableError):
                return parse_object(line)
        raise


def _objects(lines: Lines, rows: Ints) -> list[dict[str, Any]]:
    objects = []
    for row in rows.tolist():
        with suppress(UnreadableError):
            objects.append(parse_object(lines.line(row)))
    return objects


def _without_registry_prefix(messages: Messages) -> Messages:
    long_enough = messages.lengths > REGISTRY_PREFIX_BYTES
    if not long_enough.any():
        return messages
    framed = long_enough & (messages.data.take(messages.starts, mode="clip") == 0)
    if not framed.any():
        return messages
    cut = framed * REGISTRY_PREFIX_BYTES
    return replace(messages, starts=messages.starts + cut, lengths=messages.lengths - cut)
