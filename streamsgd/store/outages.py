"""Waiting out what may pass: a broker that is down, a lost race, a commit of unknown outcome."""

import logging
import random
import threading
import time
from collections.abc import Callable

from streamsgd.formats.registry.client import RegistryUnavailable
from streamsgd.kafka.errors import Unavailable

log = logging.getLogger(__name__)

PASSING = (Unavailable, RegistryUnavailable)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 3.0
_HEALTHY_AFTER_S = 15.0


def outlasting[Result](
    attempt: Callable[[], Result],
    stop: threading.Event,
    on_outage: Callable[[Exception], None] = lambda error: None,
) -> Result | None:
    """Call until it returns or `stop` is set. Each attempt starts afresh from what is in Kafka."""
    pause_s = _FIRST_PAUSE_S
    while not stop.is_set():
        began = time.monotonic()
        try:
            return attempt()
        except PASSING as error:
            on_outage(error)
            pause_s = _FIRST_PAUSE_S if time.monotonic() - began > _HEALTHY_AFTER_S else pause_s
            log.warning("%s Trying again in %.1f s.", error, pause_s)
            stop.wait(pause_s * random.uniform(0.8, 1.2))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    return None
