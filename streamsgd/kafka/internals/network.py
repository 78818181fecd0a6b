"""The library's network client, made to fail soon and to say why."""

import itertools
import logging
import time
from functools import partial
from typing import Any

from kafka import errors as library
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Denied
from streamsgd.kafka.internals.receiving import take_over_reading
from streamsgd.kafka.translation import connection_failure

TIMEOUT_S = 10.0  # for any one answer from the cluster
_RECONNECT_MS = 50

# The library logs every retry as an error, and at debug level also the bytes of a login.
if logging.getLogger("kafka").level == logging.NOTSET:
    logging.getLogger("kafka").setLevel(logging.CRITICAL)


def client_config(connection: Connection) -> dict[str, Any]:
    """The arguments that all our consumers and producers share."""
    return {
        "kafka_client": Client,
        "bootstrap_servers": connection.bootstrap_servers,
        "bootstrap_timeout_ms": connection.connect_timeout_ms,
        "client_id": connection.client_id,
        "request_timeout_ms": int(TIMEOUT_S * 1000),
        "reconnect_backoff_max_ms": 500,
        "retry_backoff_ms": 10,
        "metrics_enabled": False,
        **connection.security,
    }


class Client(KafkaNetClient):  # type: ignore[misc]
    """Connected once constructed. The library would retry a wrong password until its timeout."""

    def __init__(self, **config: Any) -> None:
        net = _Selector(**config)
        super().__init__(net, _Manager(net, **config))
        # The library does not pass these on to its metadata requests.
        self.cluster.config.update(allow_auto_create_topics=False, retry_backoff_ms=20)
        try:
            self._bootstrap(config["bootstrap_servers"], config["bootstrap_timeout_ms"])
        except BaseException:
            self.close()
            raise

    def _bootstrap(self, servers: str, timeout_ms: int) -> None:
        deadline = time.monotonic() + timeout_ms / 1000
        attempt = self._manager.bootstrap_async(timeout_ms)
        while not attempt.succeeded():
            failure = connection_failure(servers, self._manager.last_failure)
            if attempt.is_done or isinstance(failure, Denied) or time.monotonic() > deadline:
                raise failure
            self._net.poll(timeout_ms=50, future=attempt)

    def await_ready(self, node_id: int, timeout_ms: float = TIMEOUT_S * 1000) -> bool:
        """The producer drops the request that it was about to send if this raises."""
        try:
            return bool(super().await_ready(node_id, timeout_ms))
        except library.KafkaConnectionError:
            self.poll(_RECONNECT_MS)
            return False

    def poll(self, timeout_ms: float | None = None, future: Any = None) -> None:
        # During an outage the producer asks for no wait at all, and would spin.
        super().poll(timeout_ms if timeout_ms is None else max(timeout_ms, 5), future)


class Requester:
    """Sends single requests, from any thread.

    The library's admin client drops the error codes that say which ACL is missing.
    """

    def __init__(self, connection: Connection) -> None:
        self._client = Client(**client_config(connection))
        self._client._net.start()
        self.cluster_id: str = self._client.cluster.cluster_id or ""

    def ask(self, request: Any, node_id: int | None = None) -> Any:
        manager = self._client._manager

        async def exchange() -> Any:
            if node_id is not None and manager.cluster.broker_metadata(node_id) is None:
                await manager.wait_for(manager.cluster.request_update(), TIMEOUT_S * 1000)
            return await manager.wait_for(manager.send(request, node_id), TIMEOUT_S * 1000)

        return manager.run(exchange)

    def close(self) -> None:
        close_client(self._client)


def close_client(client: Client) -> None:
    """Stop the I/O thread first: the library would close sockets under it."""
    client._net.stop(timeout_ms=TIMEOUT_S * 1000)
    if not client._manager.closed:
        client.close()


class _Selector(NetworkSelector):  # type: ignore[misc]
    def start(self) -> None:
        """Return once the I/O thread runs. It would not notice a `stop` from before that."""

        async def nothing() -> None:
            pass

        if self._io_thread is None:
            super().start()
            self.run(nothing)


class _Manager(KafkaConnectionManager):  # type: ignore[misc]
    last_failure: BaseException | None = None

    def close(self, node_id: int | None = None, timeout_ms: float | None = None) -> None:
        """At once. The library would keep offering a connection that has unsent bytes."""
        if conn := self._conns.get(node_id):
            conn.close(library.KafkaConnectionError("the connection was given up"))
        super().close(node_id, timeout_ms)

    def __init__(self, net: NetworkSelector, **config: Any) -> None:
        super().__init__(net, **config)
        # The library would give one server, drawn at random, the whole time to answer.
        servers = self.cluster.bootstrap_brokers()
        in_turn = itertools.cycle(servers)
        self.cluster.bootstrap_brokers = lambda: [next(in_turn)]
        self._turn_s = config["bootstrap_timeout_ms"] / 1000 / min(len(servers), 2)

    async def _connect(self, node: Any, conn: Any, timeout_at: float, **options: Any) -> None:
        def give_up() -> None:  # the library waits for a TLS handshake for ever
            if conn.initializing:
                conn.close(library.KafkaTimeoutError("the connection timed out"))

        if self.cluster.is_bootstrap(node.node_id):
            timeout_at = min(timeout_at, time.monotonic() + self._turn_s)
        self._net.call_at(timeout_at, give_up)
        conn.close_future.add_errback(self._note_failure)
        conn.connection_made = partial(take_over_reading, conn, conn.connection_made)
        await super()._connect(node, conn, timeout_at=timeout_at, **options)

    def _note_failure(self, error: BaseException) -> None:
        # The last attempt is often cut short by the deadline, which explains nothing.
        is_timeout = isinstance(error, library.KafkaTimeoutError) or "timed out" in str(error)
        if self.last_failure is None or not is_timeout:
            self.last_failure = error
