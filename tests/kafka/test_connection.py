import socket

import pytest

from streamsgd.errors import UsageError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Unavailable
from streamsgd.services.broker import HOST, free_port

SASL = "security.protocol=SASL_PLAINTEXT\n"


@pytest.fixture
def load(tmp_path):
    def from_text(text, servers=None):
        (tmp_path / "client.properties").write_text(text)
        return Connection.load(servers, tmp_path / "client.properties")

    return from_text


def test_servers_come_from_the_option_then_the_file_then_the_default(load):
    assert load("bootstrap.servers=a:1, b:2", "c:3").bootstrap_servers == "c:3"
    assert load("bootstrap.servers=a:1, b:2").bootstrap_servers == "a:1,b:2"
    assert Connection.load(None, None).bootstrap_servers == "localhost:9092"


def test_a_java_clients_file_is_understood(load):
    connection = load(
        "# a comment\n"
        "security.protocol : sasl_plaintext\n"
        "sasl.mechanism = SCRAM-SHA-512\n"
        "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\n"
        "    username='ann' \\\n"
        '    password="a b;=\\\\"c";\n'
        "session.timeout.ms=45000\nclient.id=mine\n"
        "enable.auto.commit=true\nisolation.level=read_uncommitted\nssl.protocol=TLSv1.3\n"
    )
    assert connection.security == {
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_mechanism": "SCRAM-SHA-512",
        "sasl_plain_username": "ann",
        "sasl_plain_password": 'a b;="c',
    }
    assert (connection.session_timeout_ms, connection.client_id) == (45000, "mine")


def test_secrets_are_kept_but_not_shown(load):
    registry = {"schema.registry.url": "http://r", "basic.auth.user.info": "ann:s3cret"}
    lines = "".join(f"{name}={value}\n" for name, value in registry.items())
    connection = load(SASL + "sasl.username=ann\nsasl.password=s3cret\n" + lines)
    assert connection.registry_properties == registry
    assert "s3cret" not in f"{connection} {connection!r}"


def test_a_password_may_end_in_a_backslash(load):
    security = load(SASL + "sasl.password=s3cret\\\nsasl.username=ann").security
    assert (security["sasl_plain_username"], security["sasl_plain_password"]) == ("ann", "s3cret\\")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SASL + "sasl.pasword=s3cret", 'Did you mean "sasl.password"'),
        ("securty.protocol=SSL", 'Did you mean "security.protocol"'),
        ("security.protocol=TLS", "not one of PLAINTEXT, SSL"),
        ("sasl.username=ann\nsasl.password=s3cret", "no security.protocol"),
        ("security.protocol=\nsasl.username=ann\nsasl.password=s3cret", "no security.protocol"),
        ("bootstrap.servers=SSL://host:9093", "asks for TLS"),
        (SASL + "sasl.mechanism=GSSAPI", "not one of PLAIN"),
        (SASL + "sasl.password=s3cret", "needs sasl.username"),
        (SASL + "sasl.mechanism=OAUTHBEARER", "module:callable"),
        (SASL + "sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.provider=os:nil", "'nil'"),
        ("security.protocol=SSL\nssl.ca.location=absent.pem", "ssl.ca.location names"),
        ("security.protocol=SSL\nssl.key.pem=s3cret", "not in PEM format"),
        ("client.id=a\ns3cret", "line 2"),
        ("session.timeout.ms=soon", "milliseconds"),
        ("bootstrap.servers=ann:s3cret@host:1", "host:port"),
        ("bootstrap.servers=host:99999", "host:port"),
    ],
)
def test_a_wrong_property_is_named_without_its_secret(load, text, message):
    with pytest.raises(UsageError, match=message) as refusal:
        load(text)
    assert "s3cret" not in str(refusal.value)


def test_a_java_key_store_gets_its_conversion_command(load, tmp_path):
    store = tmp_path / "trust.jks"
    store.write_bytes(b"\xfe\xed\xfe\xed\x00\x00\x00\x02")
    with pytest.raises(UsageError, match="keytool -importkeystore"):
        load(f"security.protocol=SSL\nssl.truststore.location={store}")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.properties: No such file"):
        Connection.load(None, tmp_path / "absent.properties")


def test_a_closed_port_gives_one_line():
    servers = f"{HOST}:{free_port()}"
    with pytest.raises(Unavailable, match=f"^Cannot reach Kafka at {servers}: connection refused"):
        Cluster(Connection(servers, connect_timeout_ms=300))


@pytest.mark.parametrize("protocol", ["PLAINTEXT", "SSL"])
def test_a_server_that_never_answers_is_given_up(load, protocol):
    with socket.create_server((HOST, 0)) as mute:
        text = f"security.protocol={protocol}\nsocket.connection.setup.timeout.ms=300"
        connection = load(text, f"{HOST}:{mute.getsockname()[1]}")
        with pytest.raises(Unavailable, match="Cannot reach Kafka"):
            Cluster(connection)


def test_a_mute_server_in_the_list_does_not_hide_a_live_one(bootstrap_servers):
    with socket.create_server((HOST, 0)) as mute:
        servers = f"{HOST}:{mute.getsockname()[1]},{bootstrap_servers}"
        for _ in range(3):  # the order is random
            with Cluster(Connection(servers, connect_timeout_ms=1500)) as cluster:
                assert cluster.cluster_id
