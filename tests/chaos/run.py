"""One chaos run: faults while rows flow, then required progress, then the comparison."""

import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from streamsgd.kafka.connection import Connection
from streamsgd.store.topics import Topics
from tests.chaos.checker import Evidence, violations
from tests.chaos.faults import LEARNERS, Faults, Stalled, kinds_of
from tests.chaos.feed import fate_of, feed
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


def chaos(faults: int, seed: int, logs: Path, terms: str | None = None) -> Result:
    result = Result()
    with Proxy() as proxy, ThreeBrokers(proxy=proxy.lead_to) as cluster:
        topics = Topics(Connection.load(cluster.bootstrap_servers), "rows")
        create_topic(cluster.bootstrap_servers, topics.input, _PARTITIONS)
        arguments = f"learn --topic rows --target y --epoch-size {_EPOCH_SIZE} --log-format json"
        arguments += f" --terms {terms}" if terms else ""
        with closing(
            Fleet([*arguments.split(), "--bootstrap-servers", proxy.servers], logs)
        ) as fleet:
            try:
                _break(
                    faults, seed, fleet, Faults(fleet, proxy, cluster, seed), topics, result, terms
                )
            except Stalled as stall:
                result.violations.append(str(stall))
                return result
            await_caught_up(topics, _RECOVERY_S)
            result.violations += fleet.failures(leave_within_s=_RECOVERY_S)
        if terms:  # a choice may have been due as they left
            learn_until_idle(topics, epoch_size=_EPOCH_SIZE, terms=terms)
        _compare(topics, result, terms)
    return result


def _break(
    count: int,
    seed: int,
    fleet: Fleet,
    faults: Faults,
    topics: Topics,
    result: Result,
    terms: str | None,
) -> None:
    stop = threading.Event()
    servers = topics.connection.bootstrap_servers
    with ThreadPoolExecutor(1) as pool, ExitStack() as mending:
        feeding = pool.submit(feed, servers, topics.input, _PARTITIONS, seed, stop, bool(terms))
        mending.callback(stop.set)
        mending.callback(faults.close)
        for _ in range(LEARNERS):
            fleet.start()
        inject(faults, itertools.islice(kinds_of(seed), count), result)
    feeding.result()


def inject(faults: Faults, kinds: Iterable[str], result: Result) -> None:
    began_s = time.monotonic()
    for kind in kinds:
        faults.inject(kind)
        result.faults[kind] += 1
        result.seconds = time.monotonic() - began_s
        if result.faults.total() % 100 == 0:
            print(f"{result.faults.total():,} faults in {result.seconds:.0f} s", flush=True)


def _compare(topics: Topics, result: Result, terms: str | None) -> None:
    fates: dict[int, dict[int, str]] = defaultdict(dict)
    for message in consume(topics.connection.bootstrap_servers, topics.input):
        fates[message.partition()][message.offset()] = fate = fate_of(message.value())
        result.messages[fate] += 1
    unbroken = replace(topics, name="unbroken")
    learn_until_idle(unbroken, epoch_size=_EPOCH_SIZE, terms=terms)
    result.violations += violations(fates, Evidence.of(topics), Evidence.of(unbroken))
    model = report(topics)
    if terms and "*" not in (model.terms or ""):
        result.violations.append(f"the terms {model.terms} have no cross")
    if not terms and not model.model_version.startswith("g1-"):
        result.violations.append(f"version {model.model_version} does not show one new plan")
    if not model.changes:
        result.violations.append("the flip of the slope was not seen as a change")
