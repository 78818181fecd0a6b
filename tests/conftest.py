"""Fixtures for all tests. Those that need Kafka get a real one, and never skip."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,  # a first call may compile
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

_MARKERS_BY_FIXTURE = {
    "bootstrap_servers": "kafka",
    "secure_broker": "kafka",
    "data_dir": "slow",
    "browser": "slow",
    "postgres_url": "slow",
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        for fixture in _MARKERS_BY_FIXTURE.keys() & item.fixturenames:
            item.add_marker(_MARKERS_BY_FIXTURE[fixture])


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("kafka"):
        from tests.support.brokers import share_java_classes

        share_java_classes(item.config.cache.mkdir("java"))


@pytest.fixture(scope="session")
def bootstrap_servers() -> Iterator[str]:
    """One broker for each test process: in a container where Docker answers, else local."""
    from tests.support.brokers import any_broker

    with any_broker() as servers:
        yield servers


@pytest.fixture(scope="session")
def connection(bootstrap_servers):
    from streamsgd.kafka.connection import Connection

    return Connection.load(bootstrap_servers)


@pytest.fixture(scope="session")
def secure_broker(tmp_path_factory):
    """A broker with TLS, SASL and ACLs on."""
    from tests.support.secure_broker import SecureBroker

    with SecureBroker(tmp_path_factory.mktemp("secure")) as broker:
        yield broker


@pytest.fixture
def topic() -> str:
    """A name that no topic has yet."""
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def data_dir() -> Path:
    directory = os.environ.get("STREAMSGD_TEST_DATA")
    if not directory:
        pytest.skip("set STREAMSGD_TEST_DATA to the directory of the public datasets")
    return Path(directory)
