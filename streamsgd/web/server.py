"""Running the web server, and beside it whatever keeps its model fresh."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from streamsgd.web.app import app_of
from streamsgd.web.feed import Feed, Following
from streamsgd.web.guard import Access

_FINISH_S = 5  # for the requests that are under way
_LEAVE_KAFKA_S = 1.0  # the follower only reads, so one that hangs in an outage can be left behind


def server_of(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,  # so that its lines have the format of ours
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than a load balancer's, which would meet closed sockets
        timeout_graceful_shutdown=_FINISH_S,
    )
    return uvicorn.Server(config)


@contextmanager
def serving(
    source: Feed | Following, listener: socket.socket, access: Access, stop: threading.Event
) -> Iterator[None]:
    """Serve in threads until the block ends. A failure sets `stop`, and is raised at the end."""
    feed = source.feed if isinstance(source, Following) else source
    server, ending = server_of(app_of(feed, access)), threading.Event()
    failures: list[BaseException] = []

    def start(name: str, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                failures.append(error)
                stop.set()

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread

    answering = start("http", lambda: server.run([listener]))
    following = isinstance(source, Following) and start("follow", lambda: source.run(ending))
    try:
        yield
    finally:
        ending.set()
        server.should_exit = True
        answering.join()
        if following:
            following.join(_LEAVE_KAFKA_S)
    if failures:
        raise failures[0]
