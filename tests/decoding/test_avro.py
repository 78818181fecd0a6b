"""Avro records equal what fastavro makes of them, and a bad one harms no other."""

import io
import json
import os
import random
import struct
import uuid

import fastavro
import pytest

from streamsgd.formats.avro.schema import Schema
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.format import MAX_MESSAGE_BYTES
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import flatten
from streamsgd.formats.registry.client import Registry
from tests.support.registry import ScriptedRegistry, framed
from tests.support.tables import SKIPPED, assert_same, meaning_of, rows_of

SEEDS = range(int(os.environ.get("STREAMSGD_TEST_SEEDS", 25)))
LOGICAL = [("int", "date"), ("string", "uuid"), ("long", "unheard-of"), ("int", "timestamp-millis")]
LOGICAL += [("long", f"{z}timestamp-{u}") for z in ("", "local-") for u in ("millis", "micros")]
BEYOND_THE_LOOP = ["bytes", ["null", "long", "string"], {"type": "array", "items": "double"}]
BEYOND_THE_LOOP += [
    {"type": "map", "values": "long"},
    {"type": "int", "logicalType": "time-millis"},
]
TEXTS = ["", "a", "north", "é😀", "a\0b", "\N{REPLACEMENT CHARACTER}", "x" * 200, "1.0"]


def record(name="R", **types):
    fields = [{"name": field, "type": schema} for field, schema in types.items()]
    return {"type": "record", "name": name, "fields": fields}


def encoded(schema, value):
    stream = io.BytesIO()
    fastavro.schemaless_writer(stream, schema, value)
    return stream.getvalue()


class Generator(random.Random):
    def record(self, depth=2):
        names = self.sample(["a", "b", "c", "d", "e", "f", "*", "^a$"], self.randint(0, 7))
        return record(self.name(), **{name: self.type(depth) for name in names})

    def name(self):
        return f"space.N{self.getrandbits(40)}"

    def type(self, depth):
        if self.random() < 0.02:
            return self.choice(BEYOND_THE_LOOP)
        base, logical = self.choice(LOGICAL)
        decimal = {"logicalType": "decimal", "precision": self.choice([4, 18, 28])}
        decimal["scale"] = self.choice([0, 2, decimal["precision"]])
        schema = self.choice(
            [
                *("double", "float", "long", "int", "boolean", "string", "null"),
                *[{"type": base, "logicalType": logical}] * 2,
                {"type": "enum", "name": self.name(), "symbols": ["x", "y", "z"]},
                {"type": "bytes", **decimal},
                {"type": "fixed", "name": self.name(), "size": 12, **decimal},
                *([self.record(depth - 1)] if depth else []),
            ]
        )
        return (
            schema
            if schema == "null"
            else self.choice([schema, ["null", schema], [schema, "null"]])
        )

    def value(self, schema):
        if isinstance(schema, list):
            return self.value(self.choice(schema))
        schema = {"type": schema} if isinstance(schema, str) else schema
        kind, logical = schema["type"], schema.get("logicalType")
        if kind == "record":
            return {field["name"]: self.value(field["type"]) for field in schema["fields"]}
        if kind in ("int", "long", "bytes", "fixed"):
            bits = self.choice([1, 7, 12, 20, 31] + [45, 53, 54, 63] * (kind != "int"))
            number = self.choice([-(2**bits), self.randrange(-(2**bits), 2**bits)])
            size = schema.get("size", bits // 8 + 1)
            return number if kind in ("int", "long") else number.to_bytes(size, signed=True)
        if kind in ("double", "float"):
            anything = struct.unpack_from(kind[0], self.randbytes(8))[0]
            return self.choice([anything, anything, self.random(), -0.0, float("nan"), -1e999])
        if logical == "uuid":
            text = str(uuid.UUID(int=self.getrandbits(128)))
            return self.choice([text, text, text, text.upper(), "none"])
        choices = {"boolean": [False, True], "string": TEXTS, "enum": "xyz", "null": [None]}
        return self.choice((choices | {"array": [[], [1.5]], "map": [{}, {"k": 1}]})[kind])

    def body(self, schema):
        """Written without the logical types, so that values beyond their range get through."""
        plain = json.loads(json.dumps(schema).replace("logicalType", "doc"))
        return encoded(plain, self.value(schema))


@pytest.fixture(scope="module")
def server():
    with ScriptedRegistry() as server:
        yield server


@pytest.fixture
def decode(server):
    decoder = Decoder(Registry.from_properties(server.url, {}))
    return lambda values: rows_of(decoder.decode(Messages.of(values)))


@pytest.mark.parametrize("seed", SEEDS)
def test_records_of_several_schemas_equal_fastavros(seed, server, decode):
    generator = Generator(seed)
    schemas = {server.add(s): s for s in [generator.record() for _ in range(1 + seed % 3)]}
    ids = generator.choices(list(schemas), k=60)
    bodies = [generator.body(schemas[schema_id]) for schema_id in ids]
    for row, schema_id, body in zip(
        decode(list(map(framed, ids, bodies, strict=False))), ids, bodies, strict=True
    ):
        try:
            expected = flatten(fastavro.schemaless_reader(io.BytesIO(body), schemas[schema_id]))
        except ValueError, OverflowError:
            expected = "the message does not match its Avro schema"
        assert_same(row, expected, body, spelled=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzzed_records_are_faults_or_else_equal_fastavros(seed, server, decode):
    generator = Generator(seed)
    schema = generator.record()
    schema_id, singly = server.add(schema), Schema((json.dumps(schema),)).fields
    bodies = [bytearray(generator.body(schema)) for _ in range(100)]
    for body in bodies:
        at = generator.randint(0, len(body))
        junk = generator.choice([b"", b"\xff" * 9 + b"\1", b"\x80" * 11, generator.randbytes(1)])
        body[at : at + generator.choice([0, 1, 1, 1, 10**6])] = junk
    values = [framed(schema_id, bytes(body)) for body in bodies]
    rows = decode(values)
    for row, body in zip(rows, bodies, strict=True):
        if isinstance(row, dict):  # the loop is the stricter: fastavro takes an index of -1
            assert_same(row, meaning_of(bytes(body), singly), body, spelled=True)
    for row, value in zip(rows[:10], values, strict=False):
        assert_same(row, decode([value])[0], value, spelled=True)


@pytest.mark.parametrize("last", ["string", ["string"]], ids=["loop", "fastavro"])
def test_each_fault_is_its_own_rows(last, server, decode):
    schema = record(x="double", s=last)
    schema_id, body = server.add(schema), encoded(schema, {"x": 1.5, "s": "ab"})
    expected = {
        framed(schema_id, body): {"x": 1.5, "s": "ab"},
        framed(schema_id, body[:-1]): "does not match",
        framed(schema_id, body + b"\0"): "1 byte after",
        framed(schema_id, b""): "does not match",
        framed(schema_id, body[:-1] + b"\xff"): "does not match",
        framed(schema_id, body + bytes(MAX_MESSAGE_BYTES)): "more than 1,048,576 bytes",
        framed(999_999, body): "no schema with the id 999999",
        framed(2**32 - 1, body): "no schema with the id",
        framed(server.add("syntax", schemaType="PROTOBUF"), b"\0\x08\1"): "is Protobuf",
        framed(server.add({}, schemaType="JSON"), b'{"x":2}'): {"x": 2.0},
        framed(server.add("double"), bytes(8)): "not a record",
        framed(server.add(record(x="nonsense")), body): "schema is unusable",
        framed(server.add(record(x={"type": "array", "items": "null"})), b"\0"): "hold nothing",
        b'{"x":3}': {"x": 3.0},
        None: SKIPPED,
    }
    for row, wanted in zip(decode(list(expected)), expected.values(), strict=True):
        assert wanted in row if isinstance(wanted, str) else row == wanted


def test_interleaved_schemas_keep_their_order_when_fastavro_reads_them_all(server, decode):
    x, y = server.add(record(x=["int"])), server.add(record(y=["int"]))
    values = [framed(x, b"\0\2"), framed(y, b"\0\4"), framed(x, b"\0\6")]
    assert decode(values) == [{"x": 1}, {"y": 2}, {"x": 3}]


def test_a_recursive_schema_is_read_and_endless_depth_is_a_fault(server, decode):
    schema_id = server.add(record(next=["null", "R"], n="int"))
    short, deep = decode([framed(schema_id, b"\2\0\2\4"), framed(schema_id, b"\2" * 500_000)])
    assert short == {"next.n": 1.0, "n": 2.0} and isinstance(deep, str)


def test_a_debezium_envelope_needs_no_object_for_each_message(server, decode, monkeypatch):
    at = {"type": "long", "logicalType": "timestamp-millis"}
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    row = record("Value", id="long", at=at, price=price)
    schema = record(before=["null", row], after=["null", "Value"], op="string")
    body = encoded(schema, {"after": {"id": 2**60, "at": 1, "price": b"\4\xd2"}, "op": "c"})
    monkeypatch.setattr(Schema, "fields", None)
    after = {"id": str(2**60), "at": "1970-01-01T00:00:00.001000+00:00", "price": 12.34}
    assert decode([framed(server.add(schema), body)]) == [flatten({"after": after, "op": "c"})]


def test_without_a_registry_json_is_read_and_avro_names_the_option():
    values = [framed(7, b'{"x":1}'), framed(7, struct.pack("d", 1.5))]
    read, refused = rows_of(Decoder().decode(Messages.of(values)))
    assert read == {"x": 1.0} and "--schema-registry" in refused
