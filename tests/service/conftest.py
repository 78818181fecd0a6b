import socket
from collections.abc import Iterator

import pytest

from streamsgd.store.topics import Topics


@pytest.fixture
def topics(connection, topic) -> Topics:
    return Topics(connection, topic)


@pytest.fixture
def unserved_address() -> Iterator[str]:
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"
