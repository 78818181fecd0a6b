"""Metrics, health, logs, the version and completion."""

import json
import socket

import httpx
import pytest

from streamsgd import __version__
from streamsgd.services.learner import Status
from streamsgd.web.learner_port import STUCK_AFTER_S, learner_port
from tests.web.processes import FORMULA, SCRIPT, finished, samples


def test_a_learner_counts_each_message_once_in_its_metrics(hostile):
    found = samples(hostile.learner.http.get("/metrics").text)
    fates = [found[f"streamsgd_rows_{f}_total", "0"] for f in ("learned", "rejected", "skipped")]
    assert fates == [1500, 2, 0]
    assert found["streamsgd_lag_offsets", "0"] == 0
    assert found[("streamsgd_checkpoints_total",)] > 0
    health = hostile.learner.http.get("/healthz").json()
    assert health == {"status": "ok", "kafka_reachable": True, "partitions": [0]}


def test_a_learner_s_port_answers_only_to_localhost():
    with learner_port(Status(), "127.0.0.1", 0) as url:
        asked = httpx.get(f"{url}/metrics", headers={"Host": "other.example"}, trust_env=False)
        assert asked.status_code == 403
        assert httpx.get(f"{url}/metrics", trust_env=False).status_code == 200


def test_a_stuck_learner_is_unhealthy_and_one_in_an_outage_is_not():
    status = Status(outage="Kafka is down.")
    with learner_port(status, "127.0.0.1", 0) as url:
        health = httpx.get(f"{url}/healthz", trust_env=False)
        assert (health.status_code, health.json()["kafka_reachable"]) == (200, False)
        status.alive_s -= STUCK_AFTER_S + 1
        assert httpx.get(f"{url}/healthz", trust_env=False).status_code == 503


def test_names_stay_text_in_metrics(hostile):
    text = hostile.server.http.get("/metrics").text
    target = SCRIPT + r'"\n\x1b[31mred\x07'
    assert samples(text)["streamsgd_model_info", "squared", "second-order", target] == 1
    assert text.replace("\n", "").isprintable()


def test_names_stay_text_in_the_terminal(hostile):
    shown = finished("show", *hostile.place).stdout
    assert all(name in shown for name in (SCRIPT, FORMULA, r"\x1b[31mred\x07"))
    hostile.learner.says("Sent to .*rejected")
    assert (shown + hostile.learner.log + hostile.server.log).replace("\n", "").isprintable()


def test_json_logs_cover_the_web_server_too(file_server):
    with socket.create_connection(("127.0.0.1", httpx.URL(file_server.url).port)) as client:
        client.sendall(b"this is not HTTP\r\n\r\n")
        file_server.says(r"uvicorn.*\n")
    entries = [json.loads(line) for line in file_server.log.splitlines()]
    assert all(entry.keys() >= {"time", "level", "logger", "message"} for entry in entries)


def test_an_error_is_json_too():
    failed = finished("serve", env={"STREAMSGD_LOG_FORMAT": "json"})
    assert json.loads(failed.stderr)["level"] == "error"


def test_version_is_printed():
    assert finished("--version").stdout == f"streamsgd {__version__}\n"


@pytest.mark.parametrize(("typed", "offered"), [("ser", "serve"), ("serve --tok", "--token")])
@pytest.mark.slow
def test_the_shell_completes_commands_and_options(typed, offered):
    asked = {
        "_STREAMSGD_COMPLETE": "complete_bash",
        "COMP_WORDS": f"streamsgd {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert finished(env=asked).stdout.split() == [offered]
