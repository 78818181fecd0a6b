"""A batch of messages to a table.

Each row depends on its own message alone, never on its neighbours or on earlier batches. What
the decoder remembers only decides which messages Polars can take and which are decoded singly.
"""

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.formats import connect
from streamsgd.formats.batch import Batch
from streamsgd.formats.fields import UnreadableError
from streamsgd.formats.lines import Lines
from streamsgd.formats.messages import TOMBSTONE, Messages
from streamsgd.formats.registry.client import Registered, Registry
from streamsgd.formats.registry.framing import UNFRAMED, rows_by_schema, unframe
from streamsgd.formats.shape import Shape
from streamsgd.formats.table import Table

_TOLERATED_MISFITS = 0.02  # the share of a batch that is cheaper to decode singly than to re-parse
_SAMPLED_MISFITS = 32
_SHAPE_LIFETIME_ROWS = 1_000_000  # so that fields and text that no longer come stop costing time
_REMEMBERED_SHAPES = 16


class Decoder:
    """Safe to call from several threads."""

    def __init__(self, registry: Registry | None = None) -> None:
        self._registry = registry
        self._shapes: dict[bytes, Shape] = {}  # by Connect wrapper; bare messages under b""

    def decode(self, messages: Messages) -> Table:
        """A bad message raises nothing. The registry may, and so may too many different fields."""
        bodies, schema_ids = unframe(messages)
        batch = Batch(bodies)
        is_json = messages.lengths != TOMBSTONE
        unknown_ids = set()
        if self._registry:
            for schema_id, rows in rows_by_schema(schema_ids):
                if (registered := self._registry.lookup(schema_id)) is None:
                    unknown_ids.add(schema_id)
                elif registered.format != "JSON":
                    is_json[rows] = False
                    _decode_binary(batch, rows, registered)
        if is_json.any():
            self._decode_json(batch, np.flatnonzero(is_json))
        # JSON needs no schema. So the lack of one is to blame only where that reading has failed.
        for row, fault in batch.faults.items():
            if (schema_id := schema_ids.item(row)) in unknown_ids:
                batch.faults[row] = f"the Schema Registry knows no schema with the id {schema_id}"
            elif schema_id != UNFRAMED and not self._registry:
                batch.faults[row] = (
                    "the message has a Schema Registry's prefix: if it is Avro, give "
                    f"--schema-registry URL (read as JSON, {fault})"
                )
        return batch.table()

    def _decode_json(self, batch: Batch, rows: Ints) -> None:
        for wrapper, wrapped in connect.by_wrapper(batch.bodies(rows)):
            members = rows[wrapped]
            bodies = batch.bodies(members)
            if wrapper:
                frame, misfits = self._parse(Lines(wrapper.payloads(bodies)), wrapper.prefix)
                frame, undecoded = wrapper.with_decimals(frame)
                misfits = np.union1d(misfits, undecoded)
            else:
                frame, misfits = self._parse(Lines(bodies), b"")
            batch.add(members, frame)
            batch.decode_singly(members[misfits], connect.message_fields)

    def _parse(self, lines: Lines, prefix: bytes) -> tuple[pl.DataFrame, Ints]:
        shape = self._shapes.get(prefix)
        if shape is None or shape.rows_parsed > _SHAPE_LIFETIME_ROWS:
            shape = Shape({})
        frame, misfits = shape.parse(lines)
        readable = lines.readable(misfits)
        if len(readable) <= _TOLERATED_MISFITS * len(lines):
            return frame, misfits
        # Not evenly spaced, or a bad message that comes regularly could fill the sample.
        drawn = np.random.default_rng(0).integers(len(readable), size=_SAMPLED_MISFITS)
        extended = shape.extended(lines.objects(readable[np.unique(drawn)]))
        if extended is shape:
            return frame, misfits
        others = self._shapes if len(self._shapes) < _REMEMBERED_SHAPES else {}
        self._shapes = others | {prefix: extended}
        return extended.parse(lines)


def _decode_binary(batch: Batch, rows: Ints, registered: Registered) -> None:
    from streamsgd.formats.avro.schema import schema_of  # JSON topics don't pay for fastavro

    try:
        if registered.format != "AVRO":
            name = registered.format.title()
            raise UnreadableError(f"the message is {name}, and only JSON and Avro can be read")
        schema = schema_of(registered.texts)
    except UnreadableError as error:
        batch.faults |= dict.fromkeys(rows.tolist(), str(error))
    else:
        schema.decode(batch, rows)
