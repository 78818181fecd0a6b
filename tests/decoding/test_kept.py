"""The fields that `predict --keep` copies are those that the messages wrote."""

import io
import json

import fastavro
import polars as pl
import pytest

from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.json.writing import messages_with
from streamsgd.formats.kept import kept
from streamsgd.formats.messages import Messages
from streamsgd.formats.registry.client import Registry
from tests.support.registry import ScriptedRegistry, framed

VALUES = [17, "17", -2.5, 2**63 - 1, str(2**63 - 1), -(10**30), True, "true", "", "007", None]
VALUES += ['é\n{"\\', "[]", [], [1.5, "a", {"b": 2**70}], {"a": False, "b": {"c": "1"}}]
ENVELOPES = {
    "bare": lambda row: row,
    "debezium": lambda row: {"op": "u", "before": {"id": "old"}, "after": row},
    "connect": lambda row: {"schema": None, "payload": {"op": "c", "after": row}},
}


def copied(name, bodies, decoder=None):
    messages, decoder = Messages.of(bodies), decoder or Decoder()
    values = kept(name, unwrapped(decoder.decode(messages), None), messages, decoder)
    answers = messages_with([values], pl.DataFrame({"offset": messages.offsets}))
    return [json.dumps(json.loads(answers.value(row))[name]) for row in range(len(answers))]


@pytest.mark.parametrize("envelope", ENVELOPES.values(), ids=ENVELOPES)
@pytest.mark.parametrize("name", ["id", "order.id"])
def test_json_keeps_its_values_and_types_in_any_batch(envelope, name):
    rows = [envelope({"x": 1, "id": value, "order": {"id": value}}) for value in [*VALUES, {}]]
    bodies, expected = (
        [json.dumps(row).encode() for row in rows],
        [*map(json.dumps, VALUES), "null"],
    )
    assert copied(name, [*bodies, b"{", None]) == [*expected, "null", "null"]
    assert [copied(name, [body])[0] for body in bodies] == expected


def test_avro_keeps_its_values_and_types():
    types = {"id": "long", "code": "string", "paid": "boolean", "km": ["null", "double"]}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    schema = {"type": "record", "name": "Order", "fields": fields}
    rows = [(2**63 - 1, "17", True, 2.5), (17, "true", False, None)]
    with ScriptedRegistry() as server:
        schema_id, bodies = server.add(schema), []
        for row in rows:
            fastavro.schemaless_writer(
                body := io.BytesIO(), schema, dict(zip(types, row, strict=True))
            )
            bodies.append(framed(schema_id, body.getvalue()))
        decoder = Decoder(Registry.from_properties(server.url, {}))
        for name, values in zip(types, zip(*rows, strict=True), strict=True):
            assert copied(name, bodies, decoder) == [*map(json.dumps, values)]
