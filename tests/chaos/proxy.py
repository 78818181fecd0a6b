"""A loopback proxy between learners and brokers, which sees their commits and can cut them off."""

import asyncio
import math
import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from streamsgd.services.broker import HOST

PRODUCE, END_TRANSACTION, COMMIT_OFFSETS = 0, 26, 28  # Kafka's numbers for these requests
_ABORT = -1
_HANDLED_S = 0.05


# When the broker gets a request whose connection is cut. "late" is in the middle of the next
# transaction under the same id, as from a congested network or a stalled thread of the broker.
Delivery = Literal["never", "at once", "late"]


class Ambush(NamedTuple):
    request: int
    delivery: Delivery
    sprung: threading.Event


class _Held:
    def __init__(self) -> None:
        self.writes = 0  # under its transactional id, since it was sent
        self.is_due, self.is_delivered = asyncio.Event(), asyncio.Event()


class Proxy:
    """Tells learners apart by their client ids, up to the first dash."""

    def __init__(self, bytes_a_second: float = math.inf) -> None:
        self._bytes_a_second = bytes_a_second
        self.ports: list[int] = []
        self.committed_s: dict[str, float] = {}  # when each learner last committed
        self._ambushes: dict[str, Ambush] = {}
        self._held: dict[bytes, _Held] = {}  # by transactional id
        self._links: dict[str, set[asyncio.StreamWriter]] = defaultdict(set)
        self._servers: list[asyncio.Server] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def servers(self) -> str:
        return ",".join(f"{HOST}:{port}" for port in self.ports)

    def lead_to(self, port: int) -> int:
        serving = asyncio.start_server(lambda *client: self._relay(*client, port), HOST, 0)
        self._servers.append(self._call(serving))
        self.ports.append(self._servers[-1].sockets[0].getsockname()[1])
        return self.ports[-1]

    def cut(self, learner: str) -> bool:
        """Drop all its connections. Tells whether it had any."""
        return self._call(self._cut(learner))

    def cut_at(self, learner: str, request: int, delivery: Delivery, timeout_s: float) -> bool:
        """Drop them all at its next request of this kind. Tells whether one came."""
        ambush = self._ambushes[learner] = Ambush(request, delivery, threading.Event())
        ambush.sprung.wait(timeout_s)
        return self._ambushes.pop(learner, None) is None

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _close(self) -> None:
        for server in self._servers:
            server.close()
        relays = asyncio.all_tasks() - {asyncio.current_task()}
        for relay in relays:
            relay.cancel()
        await asyncio.gather(*relays, return_exceptions=True)

    async def _cut(self, learner: str) -> bool:
        links = self._links.pop(learner, set())
        for link in links:
            link.transport.abort()
        return bool(links)

    async def _relay(self, requests, to_client, port: int) -> None:
        with suppress(OSError, EOFError, asyncio.CancelledError):
            answers, to_broker = await asyncio.open_connection(HOST, port)
            answering = asyncio.create_task(_copy(answers, to_client))
            try:
                await self._pass_requests(requests, to_broker, to_client)
            finally:
                answering.cancel()
                to_broker.close()
        to_client.close()
        for links in self._links.values():
            links.discard(to_client)

    async def _pass_requests(self, requests, to_broker, to_client) -> None:
        while True:
            size = await requests.readexactly(4)
            request = await requests.readexactly(int.from_bytes(size))
            kind, id_bytes = int.from_bytes(request[:2]), int.from_bytes(request[8:10])
            learner = request[10 : 10 + id_bytes].decode().partition("-")[0]
            self._links[learner].add(to_client)
            if kind == END_TRANSACTION and not request[-2]:  # its last field: to commit or not
                kind = _ABORT
            ambush = self._ambushes.get(learner)
            if ambush and ambush.request == kind and self._ambushes.pop(learner, None):
                await self._cut(learner)
                ambush.sprung.set()
                if ambush.delivery != "never":
                    await self._deliver(size + request, to_broker, ambush.delivery == "late")
                return
            if kind == PRODUCE:
                await asyncio.sleep(len(request) / self._bytes_a_second)
                await self._let_held_commit_in(_transactional_id(request))
            if kind == END_TRANSACTION:
                self.committed_s[learner] = time.monotonic()
            to_broker.write(size + request)

    async def _deliver(self, framed: bytes, to_broker, is_late: bool) -> None:
        held = _Held()
        if is_late:
            self._held[_transactional_id(framed[4:])] = held
            await held.is_due.wait()
        await asyncio.sleep(_HANDLED_S * is_late)  # the write before it is to be handled first
        to_broker.write(framed)
        await asyncio.sleep(_HANDLED_S)  # a broker drops what a closed connection had sent
        held.is_delivered.set()

    async def _let_held_commit_in(self, transactional_id: bytes) -> None:
        """Between a transaction's first write and its others."""
        if held := self._held.get(transactional_id):
            held.writes += 1
            if held.writes > 1:
                held.is_due.set()
                await held.is_delivered.wait()
                self._held.pop(transactional_id, None)


def _transactional_id(request: bytes) -> bytes:
    """The first field of a write (version 9) or a commit (version 3), after an empty tag list."""
    at = 11 + int.from_bytes(request[8:10])
    return request[at + 1 : at + request[at]]


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await source.read(1 << 16)) and not sink.is_closing():
            sink.write(data)
            await sink.drain()
    sink.close()
