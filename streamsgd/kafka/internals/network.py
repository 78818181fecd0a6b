"""The library's network client, made to fail clearly and to receive large responses cheaply."""

import io
import itertools
import logging
import ssl
import time
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np
from kafka import errors as library
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector
from kafka.protocol.consumer import FetchResponse

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Denied
from streamsgd.kafka.translation import connection_failure

TIMEOUT_S = 10.0  # for any one answer from the cluster

_UUID_BYTES = 16
_MAX_HEADER_BYTES = 1024
_MAX_RESPONSE_BYTES = 2**28
_WOULD_BLOCK = (BlockingIOError, InterruptedError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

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
        net = NetworkSelector(**config)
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


class _Manager(KafkaConnectionManager):  # type: ignore[misc]
    last_failure: BaseException | None = None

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
        conn.connection_made = partial(_take_over_reading, conn, conn.connection_made)
        await super()._connect(node, conn, timeout_at=timeout_at, **options)

    def _note_failure(self, error: BaseException) -> None:
        # The last attempt is often cut short by the deadline, which explains nothing.
        if self.last_failure is None or "timed out" not in str(error):
            self.last_failure = error


def _take_over_reading(conn: Any, connection_made: Callable[[Any], None], transport: Any) -> None:
    """The library reads 4,096 bytes at a time, and copies each response about five times."""
    transport._read_from_sock = _read_responses(conn, transport)
    connection_made(transport)
    conn.parser.receive_bytes = partial(_decode, conn.parser)


async def _read_responses(conn: Any, transport: Any) -> None:
    try:
        while transport.is_reading():
            size = int.from_bytes(await _receive(transport, 4))
            if size > _MAX_RESPONSE_BYTES:
                raise library.KafkaProtocolError("its answer is not in Kafka's protocol")
            conn.data_received(await _receive(transport, size))
            if conn.initializing:
                # A refused login must be heard before the end of the connection that follows it.
                await transport._net.sleep(0)
    except OSError as error:
        transport.abort(library.KafkaConnectionError(error))
    except library.KafkaError as error:
        transport.abort(error)
    except Exception:
        transport.abort(library.KafkaProtocolError("its answer cannot be decoded"))


async def _receive(transport: Any, size: int) -> memoryview:
    """Exactly so many bytes, straight from the socket into their place."""
    buffer = np.empty(size, np.uint8).data
    filled = 0
    while filled < size:
        try:
            received = transport._sock.recv_into(buffer[filled:])
        except _WOULD_BLOCK:
            await transport._net.wait_read(transport._sock)
            continue
        if received == 0:
            raise library.KafkaConnectionError("it closed the connection")
        filled += received
    transport.last_read = time.monotonic()
    return buffer


def _decode(parser: Any, frame: memoryview) -> list[tuple[int, Any]]:
    """Stands in for the parser's `receive_bytes`, given one whole response."""
    request = parser.in_flight_requests[0]
    if getattr(request, "request_api_key", None) != FetchResponse.API_KEY:
        return [parser._process_response(io.BytesIO(frame))]
    kind = parser.in_flight_requests.popleft().get_response_class()
    front = io.BytesIO(frame[:_MAX_HEADER_BYTES])
    correlation_id = kind.parse_header(front).correlation_id
    response, _ = _fetch_decoder(request.request_api_version)(frame, front.tell())
    return [(correlation_id, response)]


@cache
def _fetch_decoder(version: int) -> FunctionType:
    """A copy of the library's generated decoder that leaves the records where they arrived."""
    flexible = FetchResponse.flexible_version_q(version)
    decode = FetchResponse._struct.compiled_decode_from(version, flexible, flexible, FetchResponse)
    return FunctionType(decode.__code__, {**decode.__globals__, "bytes": _copy_only_ids})


def _copy_only_ids(field: memoryview) -> bytes | memoryview:
    return field if len(field) > _UUID_BYTES else bytes(field)
