"""One chaos run: faults while rows flow, then required progress, then the comparison."""

import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from streamsgd.kafka.connection import Connection
from streamsgd.store.topics import Topics
from tests.chaos import labels
from tests.chaos.checker import Evidence, violations
from tests.chaos.faults import LEARNERS, Faults, Stalled, kinds_of
from tests.chaos.feed import Sender, fate_of, feed
from tests.chaos.fleet import Fleet
from tests.chaos.proxy import Proxy
from tests.support.brokers import ThreeBrokers
from tests.support.clients import consume, create_topic
from tests.support.learners import await_caught_up, learn_until_idle, report

_PARTITIONS = 6
_EPOCH_SIZE = 500
_RECOVERY_S = 90


@dataclass
class Result:
    faults: Counter[str] = field(default_factory=Counter)
    messages: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    violations: list[str] = field(default_factory=list)
    passed: str = "No row lost or repeated, and the same bits as the unbroken run."

    def __str__(self) -> str:
        lines = [f"{self.faults.total():,} faults in {self.seconds:.0f} s:"]
        lines += [f"{count:>9,} {kind}" for kind, count in self.faults.most_common()]
        lines += [f"{self.messages.total():,} messages:"]
        lines += [f"{count:>9,} {fate}" for fate, count in self.messages.most_common()]
        return "\n".join(lines + (self.violations or [self.passed]))


def chaos(
    faults: int, seed: int, logs: Path, terms: str | None = None, joins: bool = False
) -> Result:
    result, options = Result(), {"epoch_size": _EPOCH_SIZE}
    options |= ({"terms": terms} if terms else {}) | (labels.OPTIONS if joins else {})
    with Proxy() as proxy, ThreeBrokers(proxy=proxy.lead_to) as cluster:
        servers = cluster.bootstrap_servers
        topics = Topics(Connection.load(servers), "rows")
        create_topic(servers, topics.input, _PARTITIONS, labels.ANY_TIME)
        sender = Sender(servers, topics.input)
        if joins:
            create_topic(servers, labels.TOPIC, labels.PARTITIONS, labels.ANY_TIME)
            sender = labels.LateSender(servers, topics.input, seed)
        arguments = ["learn", "--topic", topics.input, "--target", "y", "--log-format", "json"]
        arguments += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with closing(Fleet([*arguments, "--bootstrap-servers", proxy.servers], logs)) as fleet:
            feeding = partial(feed, sender, _PARTITIONS, seed, is_bent=bool(terms))
            kinds = itertools.islice(kinds_of(seed), faults)
            try:
                _break(kinds, fleet, Faults(fleet, proxy, cluster, seed), feeding, result)
            except Stalled as stall:
                result.violations.append(str(stall))
                return result
            await_caught_up(topics, _RECOVERY_S)
            if joins:
                labels.await_audit(topics, _RECOVERY_S)
            result.violations += fleet.failures(leave_within_s=_RECOVERY_S)
        if terms:  # a choice may have been due as they left
            learn_until_idle(topics, **options)
        _compare(topics, result, options)
    return result


def _break(
    kinds: Iterable[str],
    fleet: Fleet,
    faults: Faults,
    feed_until: Callable[[threading.Event], None],
    result: Result,
) -> None:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool, ExitStack() as mending:
        feeding = pool.submit(feed_until, stop)
        mending.callback(stop.set)
        mending.callback(faults.close)
        for _ in range(LEARNERS):
            fleet.start()
        inject(faults, kinds, result)
    feeding.result()


def inject(faults: Faults, kinds: Iterable[str], result: Result) -> None:
    began_s = time.monotonic()
    for kind in kinds:
        faults.inject(kind)
        result.faults[kind] += 1
        result.seconds = time.monotonic() - began_s
        if result.faults.total() % 100 == 0:
            print(f"{result.faults.total():,} faults in {result.seconds:.0f} s", flush=True)


def _compare(topics: Topics, result: Result, options: dict) -> None:
    found, model, terms = Evidence.of(topics), report(topics), options.get("terms")
    unbroken, join = replace(topics, name="unbroken"), None
    if model.join:
        join = labels.PlainJoin(topics, found)
        result.violations += join.violations(model.labels_unmatched)
        labels.begin_with_decisions(unbroken, found)
    fates: dict[int, dict[int, str]] = defaultdict(dict)
    for message in consume(topics.connection.bootstrap_servers, topics.input):
        fate = join.fate_of(message) if join else fate_of(message.value())
        fates[message.partition()][message.offset()] = fate
        result.messages[fate] += 1
    learn_until_idle(unbroken, **options)
    result.violations += violations(fates, found, Evidence.of(unbroken))
    if terms and "*" not in (model.terms or ""):
        result.violations.append(f"the terms {model.terms} have no cross")
    if not terms and not model.model_version.startswith("g1-"):
        result.violations.append(f"version {model.model_version} does not show one new plan")
    if not model.changes:
        result.violations.append("the flip of the slope was not seen as a change")
