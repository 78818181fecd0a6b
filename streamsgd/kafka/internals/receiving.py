"""Responses read straight from the socket into the buffer that they are learned from.

The library reads 4,096 bytes at a time, and copies each response about five times.
"""

import io
import socket
import ssl
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np
from kafka import errors as library
from kafka.protocol.consumer import FetchResponse

_UUID_BYTES = 16
_MAX_HEADER_BYTES = 1024
_LARGE_BYTES = 2**20
_MAX_RESPONSE_BYTES = 2**28
_WOULD_BLOCK = (BlockingIOError, InterruptedError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

# Faulting in fresh pages costs more than filling them, so large buffers are used again.
_spare_buffers: deque[memoryview] = deque(maxlen=3)


def take_over_reading(conn: Any, connection_made: Callable[[Any], None], transport: Any) -> None:
    """Wraps one connection's `connection_made`."""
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
    except Exception as error:
        cause = type(error).__name__  # its text might quote a login's answer
        transport.abort(library.KafkaProtocolError(f"its answer cannot be decoded ({cause})"))


async def _receive(transport: Any, size: int) -> memoryview:
    sock, is_large = transport._sock, size >= _LARGE_BYTES
    buffer = _recycled_buffer(size) if is_large else memoryview(bytearray(size))
    filled = 0
    while filled < size:
        try:
            received = sock.recv_into(buffer[filled:])
        except _WOULD_BLOCK:
            if is_large:
                _wake_at(sock, size - filled)
            await transport._net.wait_read(sock)
            continue
        if received == 0:
            raise library.KafkaConnectionError("it closed the connection")
        filled += received
    if is_large:
        _wake_at(sock, 1)
    transport.last_read = time.monotonic()
    return buffer


def _wake_at(sock: socket.socket, byte_count: int) -> None:
    """Sleep until more has arrived, since each waking takes the GIL from the learner.

    Not under TLS, where the socket's bytes are not the response's.
    """
    if sys.platform == "linux" and not isinstance(sock, ssl.SSLSocket):
        with suppress(OSError):
            surely_fits = sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 4
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(byte_count, surely_fits))


def _recycled_buffer(size: int) -> memoryview:
    """A buffer that becomes spare again once the last view of it is gone."""
    memory = memoryview(b"")
    with suppress(IndexError):
        memory = _spare_buffers.pop()
    if len(memory) < size:
        memory = np.empty(size + _LARGE_BYTES, np.uint8).data
    lease = np.frombuffer(memory, np.uint8, size)
    weakref.finalize(lease, _spare_buffers.append, memory)
    return lease.data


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
