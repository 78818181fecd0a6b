import logging
import re
import traceback
from pathlib import Path

import pytest

from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.formats.messages import Messages
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.errors import Denied, Unavailable
from streamsgd.kafka.reader import GroupReader, Reader
from streamsgd.kafka.writer import Writer
from tests.support.certificates import Identity
from tests.support.clients import produce
from tests.support.reading import await_shares, poll_until, values_of
from tests.support.secure_broker import LOGINS, PASSWORD, SUPER_USER, token

WRONG = f"not-{PASSWORD}"
PROVIDER = "sasl.oauthbearer.token.provider"
NO_IDENTITY = dict.fromkeys(["ssl.certificate.location", "ssl.key.location"])
BRIEFLY = {"socket.connection.setup.timeout.ms": "500"}


def expired_token():
    return token(lifetime_s=-500)


def failing_provider():
    raise RuntimeError(PASSWORD)


def copy_one_message(connection, source, prefix):
    """All that a learner does with Kafka."""
    state = TopicSpec(f"{prefix}.state", 1, {"cleanup.policy": "compact"}, {"segment.bytes": "1"})
    with Cluster(connection) as cluster:
        cluster.describe(source)
        cluster.ensure([state])
    with GroupReader(connection, prefix, source) as reader, Writer(connection, prefix) as writer:
        await_shares([reader], 1)
        reader.seek(0, 0)
        [value] = values_of(poll_until(reader, 1))
        writer.begin()
        writer.send(state.name, value, key=b"k")
        writer.commit((reader, 0, 1))
    with Reader(connection) as reader:
        return values_of(reader.read(state.name, 0, 0, 1))


@pytest.mark.parametrize("login", LOGINS)
def test_every_login_works_and_logs_no_secret(secure_broker, topic, login, caplog):
    caplog.set_level(logging.DEBUG)
    connection = secure_broker.connection(login)
    sent = [b"%0999d" % i for i in range(3000)]  # more than a socket takes at once
    with Cluster(connection) as cluster, Writer(connection, topic) as writer:
        cluster.ensure([TopicSpec(topic)])
        writer.begin()
        writer.send_many(topic, Messages.of(sent))
        writer.commit()
    with Reader(connection) as reader:
        assert values_of(reader.read(topic, 0, 0, len(sent))) == sent
    assert PASSWORD not in caplog.text + repr(connection)


def test_a_reader_outlasts_its_login(secure_broker, topic):
    secure_broker.create_topic(topic)
    with Reader(secure_broker.connection("OAUTHBEARER")) as reader:
        reader.assign(topic, {0: 0})
        assert reader.poll(2.2) == []
        produce(secure_broker.bootstrap_servers, topic, [b"a"])
        assert values_of(poll_until(reader, 1)) == [b"a"]


@pytest.mark.parametrize("inline", [False, True])
def test_javas_names_for_pem_stores_work(secure_broker, tmp_path, inline):
    identity = Identity.create(SUPER_USER, secure_broker.authority)
    key, certificate = identity.key_pem(PASSWORD), identity.certificate_pem()
    (tmp_path / "keystore.pem").write_text(key + certificate)
    files = {
        "ssl.keystore.location": str(tmp_path / "keystore.pem"),
        "ssl.truststore.location": str(secure_broker.ca_file),
    }
    texts = {
        "ssl.keystore.key": key,
        "ssl.keystore.certificate.chain": certificate,
        "ssl.truststore.certificates": secure_broker.ca_file.read_text(),
    }
    java = {k: v.strip().replace("\n", " \\\n  ") for k, v in (texts if inline else files).items()}
    changes = NO_IDENTITY | {"ssl.ca.location": None, "ssl.keystore.type": "PEM"} | java
    with Cluster(secure_broker.connection("mTLS", changes=changes)) as cluster:
        assert cluster.describe("absent") is None


def test_the_host_name_is_checked_unless_that_is_turned_off(secure_broker):
    port = secure_broker.properties("TLS")["bootstrap.servers"].rpartition(":")[2]
    by_name = {"bootstrap.servers": f"localhost:{port}"}  # the certificate has only the address
    with pytest.raises(Denied, match="not trusted"):
        Cluster(secure_broker.connection("TLS", changes=by_name))
    unchecked = by_name | {"ssl.endpoint.identification.algorithm": ""}
    Cluster(secure_broker.connection("TLS", changes=unchecked)).close()


@pytest.mark.parametrize(
    ("login", "changes", "kind", "message"),
    [
        ("PLAIN", {"sasl.password": WRONG}, Denied, "refused the login"),
        ("SCRAM-SHA-512", {"sasl.password": WRONG}, Denied, "refused the login"),
        ("OAUTHBEARER", {PROVIDER: f"{__name__}:expired_token"}, Denied, "refused the login"),
        (
            "OAUTHBEARER",
            {PROVIDER: f"{__name__}:failing_provider", **BRIEFLY},
            Unavailable,
            "provider raised RuntimeError",
        ),
        ("TLS", {"ssl.ca.location": None}, Denied, "not trusted.*ssl.ca.location"),
        ("mTLS", NO_IDENTITY, Denied, "refused the TLS.*ssl.certificate.location"),
        ("mTLS", {"ssl.key.password": WRONG}, UsageError, "ssl.key.password"),
        ("mTLS", {"ssl.key.password": None}, UsageError, "ssl.key.password"),
        ("TLS", {"security.protocol": "PLAINTEXT", **BRIEFLY}, Unavailable, "security.protocol"),
        ("PLAIN", {"security.protocol": "SSL", **BRIEFLY}, Unavailable, "security.protocol"),
    ],
)
def test_a_failed_login_is_one_line_with_no_secret(secure_broker, login, changes, kind, message):
    with pytest.raises(kind, match=message) as failure:
        Cluster(secure_broker.connection(login, changes=changes))
    assert "\n" not in str(failure.value)
    assert PASSWORD not in "".join(traceback.format_exception(failure.value))


def test_granting_what_each_error_asks_for_is_enough(secure_broker, topic):
    produce(secure_broker.bootstrap_servers, topic, [b"a"])
    user, prefix = secure_broker.new_user(), f"own-{topic}"
    secure_broker.create_topic(f"{prefix}.state", configs={"cleanup.policy": "compact"})
    secure_broker.grant(user, "Describe", "topic", f"{prefix}.state")
    connection, asked = secure_broker.connection(user=user), []
    for _ in range(8):
        try:
            assert copy_one_message(connection, topic, prefix) == [b"a"]
            break
        except Denied as denial:
            asked.append(re.search(r'ACL: (\w+) on ([\w ]+) "(.+)"\.$', str(denial)).groups())
            secure_broker.grant(user, *asked[-1])
    assert asked == [
        ("Describe", "topic", topic),
        ("Write", "transactional id", prefix),
        ("Read", "group", prefix),
        ("Read", "topic", topic),
        ("Write", "topic", f"{prefix}.state"),
        ("Read", "topic", f"{prefix}.state"),
    ]


def test_the_acls_of_the_manual_are_enough(secure_broker, topic):
    produce(secure_broker.bootstrap_servers, topic, [b"a"])
    user, prefix = secure_broker.new_user(), f"own-{topic}"
    manual = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
    for resource, name, operations in re.findall(r"^\| (.+) \| `(T.*)` \| (.+) \|$", manual, re.M):
        name = topic if name == "T" else prefix
        secure_broker.grant(user, operations.replace(" ", ""), resource, name, name == prefix)
    assert copy_one_message(secure_broker.connection("mTLS", user), topic, prefix) == [b"a"]


def test_topics_that_we_may_not_create_are_all_spelt_out(secure_broker, topic):
    specs = [TopicSpec(f"{topic}.a", 3, {"cleanup.policy": "compact"}), TopicSpec(f"{topic}.b")]
    connection = secure_broker.connection(user=secure_broker.new_user())
    with Cluster(connection) as cluster, pytest.raises(Denied, match="ACL Create") as denial:
        cluster.ensure(specs)
    wanted = f'"{topic}.a" (partitions=3, cleanup.policy=compact); "{topic}.b" (partitions=1)'
    assert wanted in str(denial.value)


def test_each_call_on_a_hidden_topic_names_its_acl(secure_broker, topic):
    secure_broker.create_topic(topic)
    user = secure_broker.new_user()
    secure_broker.grant(user, "Write", "transactional id", topic)
    secure_broker.grant(user, "Read", "group", topic)
    connection = secure_broker.connection(user=user)
    with (
        Cluster(connection) as cluster,
        Reader(connection) as reader,
        GroupReader(connection, topic, topic) as member,
        Writer(connection, topic) as writer,
    ):
        assert cluster.setting(topic, "cleanup.policy") is None
        writer.begin()
        for acl, call in [
            (f'Describe on topic "{topic}"', lambda: cluster.bounds(topic, [0])),
            (f'Delete on topic "{topic}"', lambda: cluster.delete([topic])),
            ('Describe on group "other"', lambda: cluster.group_is_active("other")),
            (f'Read on topic "{topic}"', lambda: list(reader.read(topic, 0, 0, 1))),
            (f'Read on topic "{topic}"', lambda: poll_until(member, 1)),
            (f'Write on topic "{topic}"', lambda: writer.send(topic, b"x")),
        ]:
            with pytest.raises(StreamsgdError, match=acl) as denial:
                call()
            assert isinstance(denial.value, Denied)
