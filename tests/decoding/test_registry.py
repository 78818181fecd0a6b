"""Talking to a Schema Registry: a real one, and one that fails or asks who we are."""

import base64
import json
import logging
import ssl
import subprocess
import sys
import traceback

import pytest
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.messages import Messages
from streamsgd.formats.registry.client import Registry, RegistryUnavailable
from tests.support.certificates import Identity
from tests.support.registry import ScriptedRegistry, framed, real_registry
from tests.support.tables import rows_of

SECRET = "hunter2"
BASIC = "Basic " + base64.b64encode(f"ann:{SECRET}@,".encode()).decode()
X = {"name": "x", "type": "int"}
POINT = {"type": "record", "name": "Point", "fields": [X]}


def decode(registry, values=(b"\0\0\0\0\1\2",)):
    return rows_of(Decoder(registry).decode(Messages.of(values)))


@pytest.fixture
def server():
    with ScriptedRegistry() as server:
        server.add(POINT)
        yield server


@pytest.mark.slow
def test_confluents_serializer_and_a_real_registry_are_understood_as_a_schema_evolves():
    zone = {"name": "zone", "type": ["null", "string"], "default": None}
    versions = [
        ([X], {"x": 1}),
        ([zone, {"name": "x", "type": "double"}], {"x": 2.5, "zone": "north"}),
        ([zone, {"name": "tags", "type": {"type": "array", "items": "int"}}], {"tags": [1]}),
    ]
    context = SerializationContext("points", MessageField.VALUE)
    with real_registry() as url:
        client = SchemaRegistryClient({"url": url})
        values = [
            AvroSerializer(client, json.dumps(POINT | {"fields": fields}))(record, context)
            for fields, record in versions
        ]
        draft = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
        as_json = client.register_schema("j", Schema(json.dumps(draft), "JSON"))
        proto = Schema('syntax = "proto3"; message M { int32 x = 1; }', "PROTOBUF")
        values += [framed(as_json, b'{"x":4}'), framed(client.register_schema("p", proto), b"\0")]
        *rows, protobuf, unknown = decode(
            Registry.from_properties(url, {}), [*values, framed(99, b"")]
        )
        with pytest.raises(StreamsgdError, match="does not answer as a Schema Registry"):
            decode(Registry.from_properties(url + "/mistyped", {}), values)
    assert rows == [{"x": 1}, {"x": 2.5, "zone": "north"}, {"tags": "[]\x1f1"}, {"x": 4}]
    assert "Protobuf" in protobuf and "id 99" in unknown


def test_references_to_other_schemas_are_followed(server):
    server.answers["/subjects/a%2Fb/versions/3"] = {"schema": json.dumps(POINT)}
    line = {"type": "record", "name": "Line", "fields": [{"name": "to", "type": "Point"}]}
    line["fields"].append({"name": "via", "type": ["Point"]})
    references = [{"name": "Point", "subject": "a/b", "version": 3}]
    value = framed(server.add(line, references=references), b"\2\0\4")
    assert decode(Registry.from_properties(server.url, {}), [value]) == [{"to.x": 1, "via.x": 2}]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_is_never_a_rows_fault_and_a_known_schema_outlasts_it(server, status):
    registry = Registry.from_properties(None, {"schema.registry.url": server.url})
    server.status = status
    with pytest.raises(RegistryUnavailable, match=str(status)):
        decode(registry)
    for server.status in (None, status):
        assert decode(registry) == [{"x": 1}]
    assert server.requests == 2


def test_the_next_server_is_asked_when_one_is_down(server):
    with ScriptedRegistry() as stopped:
        pass
    with pytest.raises(RegistryUnavailable):
        decode(Registry.from_properties(stopped.url, {}))
    assert decode(Registry.from_properties(f"{stopped.url}, {server.url}/", {})) == [{"x": 1}]


def test_an_id_that_is_registered_later_is_found(server):
    registry, values = Registry.from_properties(server.url, {}), [framed(2, b"\2")]
    assert "id 2" in decode(registry, values)[0]
    server.add(POINT)
    assert decode(registry, values) == [{"x": 1}]


@pytest.mark.parametrize(
    ("login", "properties", "expected"),
    [
        (f"ann:{SECRET}%40,@", {}, BASIC),
        ("", {"basic.auth.user.info": f"ann:{SECRET}@,"}, BASIC),
        ("", {"schema.registry.basic.auth.user.info": f"ann:{SECRET}@,"}, BASIC),
        ("", {"bearer.auth.token": SECRET}, f"Bearer {SECRET}"),
    ],
)
def test_credentials_are_sent_and_never_shown(server, login, properties, expected, caplog):
    caplog.set_level(logging.DEBUG)
    registry = Registry.from_properties(server.url.replace("//", "//" + login), properties)
    server.authorization = "another"
    with pytest.raises(StreamsgdError, match="refused access") as refusal:
        decode(registry)
    assert type(refusal.value) is StreamsgdError
    server.authorization = expected
    assert decode(registry) == [{"x": 1}]
    shown = f"{traceback.format_exception(refusal.value)} {registry} {vars(registry)} {caplog.text}"
    assert SECRET not in shown and BASIC not in shown


@pytest.mark.parametrize(
    ("url", "properties"),
    [
        (f"ann:{SECRET}@localhost", {}),
        (f"http://ann:{SECRET}/@localhost", {}),
        (f"http://ann:1/{SECRET}@localhost", {}),
        ("http://localhost", {"bearer.auth.token": f"{SECRET}\nx"}),
        ("http://localhost", {"bearer.auth.credentials.source": "OAUTHBEARER"}),
        ("https://localhost", {"schema.registry.ssl.ca.location": "absent.pem"}),
        ("https://localhost", {"schema.registry.ssl.ca.locaton": "ca.pem"}),
        ("https://localhost", {"schema.registry.ssl.certificate.location": __file__}),
    ],
)
def test_wrong_settings_are_refused_at_once(url, properties):
    with pytest.raises(UsageError) as refusal:
        Registry.from_properties(url, properties)
    assert SECRET not in str(traceback.format_exception(refusal.value))


def test_tls_checks_the_server_and_shows_our_certificate(tmp_path):
    authority = Identity.create("authority")
    ours, theirs = Identity.create("us", authority), Identity.create("it", authority, "127.0.0.1")
    files = {"ca": authority.certificate_pem(), "certificate": ours.certificate_pem()}
    files |= {"key": ours.key_pem(SECRET), "server": theirs.certificate_pem() + theirs.key_pem()}
    for name, pem in files.items():
        (tmp_path / name).write_text(pem)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server")
    tls.load_verify_locations(tmp_path / "ca")
    tls.verify_mode = ssl.CERT_REQUIRED
    names = ("ca", "certificate", "key")
    properties = {f"schema.registry.ssl.{name}.location": str(tmp_path / name) for name in names}
    properties["schema.registry.ssl.key.password"] = SECRET
    with ScriptedRegistry(tls) as server:
        server.add(POINT)
        assert decode(Registry.from_properties(server.url, properties)) == [{"x": 1}]
        with pytest.raises(StreamsgdError, match="TLS handshake"):
            decode(Registry.from_properties(server.url, {}))


def test_no_url_means_no_registry_and_naming_one_loads_no_library():
    assert Registry.from_properties(None, {"basic.auth.user.info": "a:b"}) is None
    code = (
        "import sys; from streamsgd.formats.registry.client import Registry;"
        "Registry.from_properties('http://localhost', {});"
        "assert not {'httpx', 'fastavro', 'numba', 'polars'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
