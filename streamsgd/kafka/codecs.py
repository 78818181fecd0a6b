"""Kafka's four compression codecs, each in pieces so that the caller can stop at a limit."""

import zlib
from collections.abc import Callable, Iterator

import cramjam
import lz4.frame
import zstandard

Codec = Callable[[memoryview], Iterator[bytes | memoryview]]

MAX_DECOMPRESSED_BYTES = 128 * 2**20  # of one record batch

_PIECE_BYTES = 2**16
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16
_DAMAGED = (zlib.error, cramjam.DecompressionError, RuntimeError, zstandard.ZstdError)
_TOO_LARGE = f"is above the limit of {MAX_DECOMPRESSED_BYTES // 2**20} MiB when decompressed"


class Decompressor:
    """Keeps the codecs' contexts, which cost more to make than a small batch does to read."""

    def __init__(self) -> None:
        self._lz4_context = lz4.frame.create_decompression_context()
        self._zstd_context = zstandard.ZstdDecompressor()

    def append(self, codec: int, body: memoryview, out: bytearray) -> None:
        """Raises ValueError with words that complete "the batch ..."."""
        # Not kept on self: that cycle would leave the contexts' megabytes to the garbage collector.
        codecs: dict[int, Codec] = {1: self._gzip, 2: self._snappy, 3: self._lz4, 4: self._zstd}
        if codec not in codecs:
            raise ValueError(f"has the unknown compression codec {codec}")
        limit = len(out) + MAX_DECOMPRESSED_BYTES
        try:
            for piece in codecs[codec](body):
                out += piece
                if len(out) > limit:
                    raise ValueError(_TOO_LARGE)
        except _DAMAGED:
            raise ValueError("cannot be decompressed") from None

    def _gzip(self, body: bytes | memoryview) -> Iterator[bytes]:
        while body:
            member = zlib.decompressobj(wbits=31)
            yield member.decompress(body, MAX_DECOMPRESSED_BYTES + 1)
            body = member.unused_data

    def _snappy(self, body: memoryview) -> Iterator[memoryview]:
        for block in _snappy_blocks(body):
            if cramjam.snappy.decompress_raw_len(block) > MAX_DECOMPRESSED_BYTES:
                raise ValueError(_TOO_LARGE)
            yield memoryview(cramjam.snappy.decompress_raw(block))

    def _lz4(self, body: memoryview) -> Iterator[bytes]:
        while True:
            piece, used, ended = lz4.frame.decompress_chunk(self._lz4_context, body, _PIECE_BYTES)
            yield piece
            body = body[used:]
            if ended and not body:
                return
            if not piece and not used:
                raise ValueError("ends in the middle of its compressed data")

    def _zstd(self, body: memoryview) -> Iterator[bytes]:
        stream = self._zstd_context.stream_reader(body, read_across_frames=True)
        while piece := stream.read(_PIECE_BYTES):
            yield piece


def _snappy_blocks(body: memoryview) -> Iterator[memoryview]:
    """Java's producer frames its blocks in the xerial format. librdkafka sends one, bare."""
    if body[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        yield body
        return
    rest = body[_XERIAL_HEADER_BYTES:]
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        yield rest[4:end]
        rest = rest[end:]
