"""`demo --live`: its broker and dashboard, and a line on how things stand every few seconds."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack

from streamsgd.cli.app import stop_on_signal
from streamsgd.cli.display import compared, joined
from streamsgd.cli.options import KafkaOptions
from streamsgd.cli.serve import dashboard_of
from streamsgd.process import prepare_process
from streamsgd.services.live_demo import Pace, live_demo
from streamsgd.services.run import fresh_topic
from streamsgd.web.feed import Feed

log = logging.getLogger("streamsgd")

_TELL_S = 5.0


def run_live(kafka: KafkaOptions, topic: str | None) -> None:
    stop = stop_on_signal()
    prepare_process()
    with ExitStack() as closing:
        topics = kafka.or_local(closing).topics(topic or fresh_topic("orders"))
        closing.enter_context(live_demo(topics, Pace(), stop))
        feed = closing.enter_context(dashboard_of(topics, stop))
        log.info("A first run pauses to compile. Ctrl-C stops it all, and removes the topics.")
        while not stop.wait(_TELL_S):
            if facts := [*_facts(feed)]:
                log.info("%s", "; ".join(facts))


def _facts(feed: Feed) -> Iterator[str]:
    if served := feed.served:
        report = served.report
        yield f"{report['rows_learned']:,} rows learned"
        if "rmse" in (scores := report["recent_scores"]):
            yield f"recent {compared({'rmse': scores['rmse']}, report['recent_baseline_scores'])}"
    if feed.join:
        yield joined(feed.join)
