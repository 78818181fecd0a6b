"""A commit that reaches the broker after its sender has gone on."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.writer import Writer
from streamsgd.services.broker import HOST, LocalBroker, free_port
from tests.chaos.proxy import END_TRANSACTION, Proxy
from tests.support.brokers import proxied
from tests.support.clients import consume, create_topic, eventually


@pytest.mark.kafka
@pytest.mark.slow
def test_a_late_commit_cannot_end_the_next_transaction_half_way(topic):
    port, controller = free_port(), free_port()
    with Proxy() as proxy, ThreadPoolExecutor(1) as pool:
        properties = proxied(port, controller, free_port(), proxy.lead_to)
        properties["controller.quorum.voters"] = f"1@{HOST}:{controller}"
        with LocalBroker(port, properties=properties, heap_mb=300) as broker:
            servers = broker.bootstrap_servers
            create_topic(servers, topic)
            connection = replace(Connection.load(f"{HOST}:{proxy.ports[0]}"), client_id="late")

            with Writer(connection, topic) as writer:
                pool.submit(proxy.cut_at, "late", END_TRANSACTION, "late", 30)
                writer.begin()
                writer.send(topic, b"unknown")
                time.sleep(0.1)
                with pytest.raises(Unavailable, match="outcome unknown"):
                    writer.commit()

            with Writer(connection, topic) as writer:
                writer.begin()
                writer.send(topic, b"first half")
                eventually(lambda: len(consume(servers, topic, isolation="read_uncommitted")) == 2)
                writer.send(topic, b"second half")  # the proxy lets the commit in before it
                writer.commit()

            eventually(lambda: consume(servers, topic))
            assert [m.value() for m in consume(servers, topic)] == [b"first half", b"second half"]
