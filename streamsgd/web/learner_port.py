"""A learner's /metrics and /healthz, on the standard library's server: it has little to answer."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import orjson
from prometheus_client import generate_latest
from prometheus_client.core import Metric

from streamsgd.services.learner import Status
from streamsgd.web.listening import is_loopback, listen, names_loopback, url_of
from streamsgd.web.metrics import CONTENT_TYPE, labelled, metric, registry_of

log = logging.getLogger(__name__)

STUCK_AFTER_S = 120.0  # well above a first run's compiling, and any timeout of Kafka's
_JSON = "application/json"


@contextmanager
def learner_port(status: Status, host: str, port: int) -> Iterator[str]:
    """Answer in a thread, at the URL that this yields."""
    registry = registry_of(lambda: _metrics(status))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if is_loopback(host) and not names_loopback(self.headers.get("Host", host)):
                self.send_error(403, "This server answers only to localhost")
            elif path == "/metrics":
                self._send(200, CONTENT_TYPE, generate_latest(registry))
            elif path == "/healthz":
                self._send(*_health(status))
            else:
                self.send_error(404, "There are /metrics and /healthz")

        def _send(self, code: int, content_type: str, body: bytes) -> None:
            self.send_response(code)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Probes and scrapes would drown the log."""

    with _Server((host, port), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listen(host, port, "--metrics-port")
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield url_of(server.socket)
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *_: object) -> None:
        log.debug("A request to the metrics port failed.", exc_info=True)


def _health(status: Status) -> tuple[int, str, bytes]:
    """An outage is no ill health: the learner waits it out, and a restart would not help."""
    is_stuck = time.monotonic() - status.alive_s > STUCK_AFTER_S
    body = {
        "status": "stuck" if is_stuck else "ok",
        "kafka_reachable": status.outage is None,
        "partitions": sorted(status.owners),
    }
    return 503 if is_stuck else 200, _JSON, orjson.dumps(body)


def _metrics(status: Status) -> Iterator[Metric]:
    owners, by = status.owners, ("partition",)
    yield metric("kafka_reachable", "Whether Kafka answers.", status.outage is None)
    yield metric("outages_total", "Attempts that ended in an outage.", status.outages)
    yield metric("checkpoints_total", "Checkpoints sent.", status.commits)
    yield metric("partitions_owned", "0 for a standby.", len(owners))
    for fate in ("learned", "rejected", "skipped"):
        yield labelled(
            f"rows_{fate}_total", f"Messages {fate}.", by,
            {(p,): getattr(owner.state.position, f"rows_{fate}") for p, owner in owners.items()},
        )  # fmt: skip
    yield labelled(
        "lag_offsets", "Offsets that are yet to be learned.", by,
        {(p,): owner.lag for p, owner in owners.items()},
    )  # fmt: skip
