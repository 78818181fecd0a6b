"""A learner's /metrics and /healthz."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from starlette.responses import Response
from starlette.routing import Route, Router

from streamsgd.model.joins import join_report
from streamsgd.services.learner import Status
from streamsgd.web.answers import answer
from streamsgd.web.guard import Guard
from streamsgd.web.joins import join_metrics, lag_of
from streamsgd.web.listening import listen, url_of
from streamsgd.web.metrics import CONTENT_TYPE, labelled, metric, registry_of
from streamsgd.web.server import server_of

STUCK_AFTER_S = 120.0  # well above a first run's compiling, and any timeout of Kafka's


@contextmanager
def learner_port(status: Status, host: str, port: int) -> Iterator[str]:
    """Answer in a thread, at the URL that this yields."""
    registry = registry_of(lambda: _metrics(status))
    routes = [
        Route("/metrics", lambda _: Response(generate_latest(registry), media_type=CONTENT_TYPE)),
        Route("/healthz", lambda _: _health(status)),
    ]
    server, listener = server_of(Guard(Router(routes), host)), listen(host, port, "--metrics-port")
    thread = threading.Thread(target=server.run, args=([listener],), name="metrics", daemon=True)
    thread.start()
    try:
        yield url_of(listener)
    finally:
        server.should_exit = True
        thread.join()


def _health(status: Status) -> Response:
    """An outage is no ill health: the learner waits it out, and a restart would not help."""
    is_stuck = time.monotonic() - status.alive_s > STUCK_AFTER_S
    body = {
        "status": "stuck" if is_stuck else "ok",
        "kafka_reachable": status.outage is None,
        "partitions": sorted(status.owners),
    }
    return answer(body, 503 if is_stuck else 200)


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
        {(p,): lag_of(owner.state, owner.lag) for p, owner in owners.items()},
    )  # fmt: skip
    reports = {p: join_report([owner.state]) for p, owner in owners.items()}
    if any(reports.values()):
        yield from join_metrics("", by, {(p,): join for p, join in reports.items() if join})
