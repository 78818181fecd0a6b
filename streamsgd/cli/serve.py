"""Commands and options that put a model on the web."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from streamsgd.cli.app import command, stop_on_signal
from streamsgd.cli.options import KafkaOptions
from streamsgd.errors import UsageError

if TYPE_CHECKING:
    from streamsgd.store.topics import Topics
    from streamsgd.web.feed import Feed

log = logging.getLogger("streamsgd")

LOOPBACK = "127.0.0.1"


@command
def serve(
    kafka: KafkaOptions,
    topic: Annotated[str | None, Option(help="Serve this topic's model, as it learns.")] = None,
    model: Annotated[Path | None, Option(help="Serve this exported file instead.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, Option(help="Any but loopback needs a token.")] = LOOPBACK,
    token: Annotated[
        str | None, Option(help="That clients must send. STREAMSGD_TOKEN keeps it out of `ps`.")
    ] = None,
) -> None:
    """Answer POST /predict from the newest model, and show it on a dashboard."""
    if (topic is None) == (model is None):
        raise UsageError("Say what to serve: either --topic or --model.")
    stop = stop_on_signal()
    from streamsgd.process import prepare_process
    from streamsgd.web.feed import Feed, Following
    from streamsgd.web.guard import Access
    from streamsgd.web.listening import listen, url_of
    from streamsgd.web.served import Saved
    from streamsgd.web.server import serving

    access = Access(host, token)
    with listen(host, port) as listener:
        url = url_of(listener)
        source = Feed(model.name, Saved(model)) if model else Following(kafka.topics(topic or ""))
        prepare_process()
        with serving(source, listener, access, stop):
            log.info("The dashboard is at %s/ and predictions at %s/predict.", url, url)
            _wait_for(stop)


@contextmanager
def dashboard_of(topics: Topics, failed: threading.Event) -> Iterator[Feed]:
    """Show a model in the browser while the block runs."""
    import webbrowser

    from streamsgd.web.feed import Following
    from streamsgd.web.guard import Access
    from streamsgd.web.listening import listen, url_of
    from streamsgd.web.server import serving

    following = Following(topics)
    with listen(LOOPBACK, 0) as listener, serving(following, listener, Access(), failed):
        url = url_of(listener)
        log.info("The dashboard is at %s/", url)
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        yield following.feed


@contextmanager
def lasting_dashboard_of(topics: Topics) -> Iterator[None]:
    """Once the block has ended well, the page stays until Ctrl-C."""
    failed = threading.Event()
    with dashboard_of(topics, failed):
        yield
        sys.stdout.flush()  # whoever reads the report should not wait for Ctrl-C
        stop = stop_on_signal()
        log.info("The dashboard stays until Ctrl-C.")
        _wait_for(stop, failed)


def _wait_for(*events: threading.Event) -> None:
    """In short waits, which let Ctrl-C through on Windows too."""
    while not any(event.wait(0.2) for event in events):
        pass
