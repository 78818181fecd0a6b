"""A batch of messages, of any formats, to a table. A row depends on its own message alone."""

import numpy as np

from streamsgd.formats.format import decoded
from streamsgd.formats.json.reading import Json
from streamsgd.formats.messages import TOMBSTONE, Messages
from streamsgd.formats.records import UnreadableError
from streamsgd.formats.registry.client import Registered, Registry
from streamsgd.formats.registry.framing import UNFRAMED, rows_by_schema, unframe
from streamsgd.formats.table import Table, joined


class Decoder:
    """Safe to call from several threads."""

    def __init__(self, registry: Registry | None = None) -> None:
        self.registry = registry

    def decode(self, messages: Messages) -> Table:
        """A bad message raises nothing, though the registry may."""
        bodies, schema_ids = unframe(messages)
        is_json = messages.lengths != TOMBSTONE
        tombstones, parts, unknown_ids = np.flatnonzero(~is_json).tolist(), [], set()
        if self.registry:
            for schema_id, rows in rows_by_schema(schema_ids):
                if (registered := self.registry.lookup(schema_id)) is None:
                    unknown_ids.add(schema_id)
                elif registered.format != "JSON":
                    is_json[rows] = False
                    parts.append((rows, _binary(registered, bodies.only(rows))))
        if len(rows := np.flatnonzero(is_json)):
            parts.append((rows, decoded(Json(), bodies.only(rows))))
        table = joined(parts, len(messages))
        # JSON needs no schema. So the lack of one is to blame only where that reading has failed.
        blamed = {}
        for row, fault in table.faults.items():
            if (schema_id := schema_ids.item(row)) in unknown_ids:
                blamed[row] = f"the Schema Registry knows no schema with the id {schema_id}"
            elif schema_id != UNFRAMED and not self.registry:
                blamed[row] = (
                    "the message has a Schema Registry's prefix: if it is Avro, give "
                    f"--schema-registry URL (read as JSON, {fault})"
                )
        table = table.without(blamed, tombstones) if blamed or tombstones else table
        return messages.targets.put_in(table) if messages.targets else table


def _binary(registered: Registered, bodies: Messages) -> Table:
    from streamsgd.formats.avro.schema import schema_of  # JSON topics don't pay for fastavro

    try:
        if registered.format != "AVRO":
            name = registered.format.title()
            raise UnreadableError(f"the message is {name}, and only JSON and Avro can be read")
        return decoded(schema_of(registered.texts), bodies)
    except UnreadableError as error:
        return Table.empty(len(bodies)).without(dict.fromkeys(range(len(bodies)), str(error)))
