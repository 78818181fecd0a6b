import hashlib
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from streamsgd.errors import StreamsgdError
from streamsgd.services.broker import HOST, LocalBroker
from streamsgd.services.broker.jars import Artifact, fetch
from tests.support.clients import consume, eventually, produce

CONTENT = b"a jar" * 1000
JAR = Artifact(hashlib.sha256(CONTENT).hexdigest(), "org/example/1/example-1.jar")
PARENT = """
import time
from streamsgd.services.broker import LocalBroker

with LocalBroker(heap_mb=300) as broker:
    print(broker.pid, broker.directory, flush=True)
    time.sleep(600)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.kafka
@pytest.mark.slow
def test_a_broker_keeps_to_loopback_and_keeps_its_data(tmp_path):
    directory = tmp_path / "naïve dir"
    with LocalBroker(directory=directory, heap_mb=300) as broker:
        sockets = psutil.Process(broker.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {HOST}
        produce(broker.bootstrap_servers, "kept", [b"a"])
        with pytest.raises(StreamsgdError, match="Another broker is using"):
            LocalBroker(directory=directory).start()
    with LocalBroker(directory=directory, heap_mb=300) as broker:
        assert [message.value() for message in consume(broker.bootstrap_servers, "kept")] == [b"a"]


@pytest.mark.kafka
@pytest.mark.slow
def test_a_broker_that_dies_is_reported_and_its_temporary_directory_removed():
    with LocalBroker(heap_mb=300) as broker:
        psutil.Process(broker.pid).kill()
        with pytest.raises(StreamsgdError, match="The local broker stopped"):
            broker.wait()
    assert not broker.directory.exists()


@pytest.mark.kafka
@pytest.mark.slow
def test_neither_broker_nor_directory_survives_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        pid, directory = parent.stdout.readline().decode().strip().split(" ", 1)
        family = [child.pid for child in psutil.Process(parent.pid).children()]
        parent.kill()
    assert int(pid) in family
    eventually(lambda: all(map(has_ended, family)) and not Path(directory).exists())


@pytest.mark.kafka
def test_a_taken_port_is_named():
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StreamsgdError, match=f"port {port}: it is taken"):
            LocalBroker(port).start()


@pytest.mark.kafka
def test_a_failed_start_gives_kafkas_reason_and_leaves_nothing():
    broker = LocalBroker(properties={"num.io.threads": "many"})
    with pytest.raises(StreamsgdError, match=r"did not start: .*num\.io\.threads"):
        broker.start()
    assert broker.pid is None and not broker.directory.exists()


needs_a_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")


@needs_a_full_device
@pytest.mark.kafka
def test_a_full_disk_at_start_is_named(tmp_path):
    (tmp_path / "server.part").symlink_to("/dev/full")
    with pytest.raises(StreamsgdError, match="No space left on device"):
        LocalBroker(directory=tmp_path).start()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The path of the one jar that a local Maven mirror serves."""
    served = tmp_path / "mirror" / JAR.path
    served.parent.mkdir(parents=True)
    served.write_bytes(CONTENT)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with ThreadingHTTPServer((HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("STREAMSGD_MAVEN_MIRROR", f"http://u:s3cret@{HOST}:{server.server_port}")
        monkeypatch.setenv("STREAMSGD_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", HOST)
        yield served
        server.shutdown()


def test_a_jar_is_fetched_once_with_progress_on_standard_error(mirror, capsys):
    with ThreadPoolExecutor(3) as pool:
        [[file]] = {tuple(files) for files in pool.map(fetch, [[JAR]] * 3, ["Example"] * 3)}
    output = capsys.readouterr()
    assert (output.out, output.err.count("GET"), "Fetching Example" in output.err) == ("", 1, True)
    mirror.unlink()
    assert fetch([JAR], "Example") == [file]
    assert file.read_bytes() == CONTENT


def test_a_damaged_cache_is_repaired(mirror):
    [file] = fetch([JAR], "Example")
    file.write_bytes(b"damaged")
    assert fetch([JAR], "Example")[0].read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(Path.unlink, "HTTP status 404"), (lambda jar: jar.write_bytes(b"other"), "its SHA-256")],
)
def test_a_failed_download_is_named_and_leaves_no_file(mirror, spoil, cause):
    spoil(mirror)
    with pytest.raises(StreamsgdError, match=f"example-1.jar from {HOST}: {cause}") as failure:
        fetch([JAR], "Example")
    assert "s3cret" not in str(failure.value)
    assert not list(Path(os.environ["STREAMSGD_CACHE_DIR"]).rglob("example*"))


@needs_a_full_device
def test_a_full_disk_during_a_download_is_named(mirror, tmp_path):
    (tmp_path / "cache" / "maven").mkdir(parents=True)
    (tmp_path / "cache" / "maven" / f"{JAR.name}.part").symlink_to("/dev/full")
    with pytest.raises(StreamsgdError, match=r"No space left on device.*STREAMSGD_CACHE_DIR"):
        fetch([JAR], "Example")
