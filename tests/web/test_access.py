"""Who is let in, and how a server that cannot start says so."""

import socket

import httpx
import pytest

from streamsgd.web.listening import names_loopback
from tests.web.processes import finished

GUARDED = ["/predict", "/model", "/metrics", "/dashboard.json", "/static/../model"]


@pytest.fixture(scope="module")
def stranger(file_server):
    with httpx.Client(base_url=file_server.url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("path", GUARDED)
def test_the_model_is_behind_the_token(file_server, stranger, path):
    token = file_server.token
    for given in ("", "Bearer", f"Bearer {token[:-1]}", f"Bearer {token}x", f"Basic {token}", "é"):
        method = "POST" if path == "/predict" else "GET"
        refused = stranger.request(method, path, headers={"Authorization": given.encode()})
        assert refused.status_code == 401
    assert token not in file_server.log


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/", "/docs", "/static/dashboard.js"])
def test_probes_and_empty_pages_need_no_token(stranger, path):
    assert stranger.get(path).status_code == 200


def test_on_loopback_a_foreign_host_header_is_refused(hostile):
    for server in (hostile.server, hostile.learner):
        assert server.http.get("/metrics", headers={"Host": "localhost:1"}).status_code == 200
        assert server.http.get("/metrics", headers={"Host": "other.example"}).status_code == 403


def test_only_loopback_names_pass_for_loopback():
    assert all(map(names_loopback, ["localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000"]))
    assert not any(map(names_loopback, ["", "localhost.example", "127.0.0.1.example", "[::]:80"]))


@pytest.mark.slow
def test_another_address_is_refused_without_a_token(model_file):
    refused = finished("serve", "--model", model_file, "--host", "0.0.0.0", "--port", 0)
    assert refused.returncode == 2
    assert "STREAMSGD_TOKEN" in refused.stderr


@pytest.mark.parametrize(
    "command", ["serve --topic t --port", "learn --topic t --target y --metrics-port"]
)
def test_a_taken_port_is_one_line(command, bootstrap_servers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = finished(*command.split(), port, "--bootstrap-servers", bootstrap_servers)
    assert failed.returncode == 1
    [line] = failed.stderr.splitlines()
    assert f"Port {port} is taken" in line
    assert command.split()[-1] in line


@pytest.mark.slow
def test_serve_takes_a_topic_or_a_file_and_not_both():
    assert finished("serve").returncode == 2
    assert finished("serve", "--topic", "t", "--model", "m.json").returncode == 2
