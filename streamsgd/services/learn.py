"""The long-running consumer: one member of a model's group of learners."""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field

from streamsgd.encoding.decoder import Decoder
from streamsgd.encoding.plan import Plan
from streamsgd.engine.checkpoint import Checkpoint, CorruptError, Origin
from streamsgd.engine.log import Entry, Markers, entries_of
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance
from streamsgd.engine.planning import SAMPLE_MESSAGES
from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster, TopicInfo
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.reader import Fetched, GroupReader, Reader
from streamsgd.kafka.writer import Writer
from streamsgd.services import history
from streamsgd.services.commands import Commands, Proposal
from streamsgd.services.following import decoder_for
from streamsgd.services.outages import outlasting
from streamsgd.services.owner import Owner
from streamsgd.services.store import Latest
from streamsgd.services.takeover import bridge_gap, continued
from streamsgd.services.topics import Topics

log = logging.getLogger(__name__)

_CHECKPOINT_SHARE = 0.04  # of the time, at most, is spent packing checkpoints
_COMMANDS_S = 0.5  # between looks for commands and partitions
_IDLE_POLL_S, _WAITING_POLL_S = 0.2, 0.02
_DECODERS = 2
_DECODED_AHEAD = 3  # fetches
_UNASSIGNED_S = 10.0  # with no partition for so long, a learner is a standby


@dataclass(frozen=True)
class Job:
    topics: Topics
    settings: Settings
    until_idle: bool = False
    accept_gap: bool = False
    checkpoint_interval_s: float = 0.25


@dataclass
class Status:
    """What a learner is doing, for health checks and metrics in other threads."""

    outage: str | None = None
    outages: int = 0
    commits: int = 0
    alive_s: float = field(default_factory=time.monotonic)
    owners: dict[int, Owner] = field(default_factory=dict)


def learn(job: Job, stop: threading.Event, status: Status | None = None) -> None:
    """Learn until `stop` is set, and then checkpoint. Only the first connection must succeed."""
    status = status or Status()
    with Cluster(job.topics.connection) as cluster:
        if not _await_topic(cluster, job, stop, status):
            return
        job.topics.create(cluster)

    def attempt() -> None:
        with ExitStack() as closing:
            _Session(job, status, closing).run(stop)

    def on_outage(error: Exception) -> None:
        status.outage, status.outages, status.owners = str(error), status.outages + 1, {}
        status.alive_s = time.monotonic()

    outlasting(attempt, stop, on_outage)


def _await_topic(cluster: Cluster, job: Job, stop: threading.Event, status: Status) -> bool:
    if cluster.describe(job.topics.input):
        return True
    if job.until_idle:
        raise StreamsgdError(f"There is no topic {job.topics.input}. Check --topic.")
    log.warning("There is no topic %s yet. Waiting for it.", job.topics.input)

    def exists() -> bool:
        while not stop.wait(_IDLE_POLL_S):
            status.alive_s = time.monotonic()
            if cluster.describe(job.topics.input):
                return True
        return False

    return bool(outlasting(exists, stop))


class _Session:
    """A learner between two outages. Nothing in memory outlives it: the next reloads it all."""

    def __init__(self, job: Job, status: Status, closing: ExitStack) -> None:
        self._job, self._topics, self._status = job, job.topics, status
        connection, topics = job.topics.connection, job.topics
        self._owners: dict[int, Owner] = {}
        self._tokens: dict[int, int] = {}
        self._writers: dict[int, Writer] = {}
        self._decoder = decoder_for(topics)
        self._cluster = closing.enter_context(Cluster(connection))
        self._reader = closing.enter_context(Reader(connection))
        self._group = closing.enter_context(GroupReader(connection, topics.prefix, topics.input))
        self._senders = closing.enter_context(ThreadPoolExecutor(8, "commit"))
        closing.callback(lambda: list(self._senders.map(Writer.close, self._writers.values())))
        self._decoders = closing.enter_context(ThreadPoolExecutor(_DECODERS, "decode"))
        self._latest = Latest(self._cluster, self._reader, topics.state)
        self._commands = Commands(self._cluster, self._reader, topics.commands)
        self._input = self._describe_input()
        self._began_s = self._looked_s = time.monotonic()
        self._packing_s = 0.0

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set() and not self._is_finished():
            self._status.alive_s = time.monotonic()
            self._follow_assignment()
            if time.monotonic() - self._looked_s > _COMMANDS_S:
                self._follow_commands()
            self._fetch()
            self._advance()
            self._commit(o for o in self._owners.values() if o.is_due(self._interval_s()))
        self._release(list(self._owners))

    # Which partitions are ours

    def _follow_assignment(self) -> None:
        tokens = self._group.assignment()
        if tokens != self._tokens:
            # The new owner may have fenced us already. It then learns again what we had not
            # committed, to the same bits, so nothing is owed to it.
            for partition in [p for p, token in self._tokens.items() if tokens.get(p) != token]:
                self._owners.pop(partition, None)
                self._senders.submit(self._writers.pop(partition).close)
            gained = [partition for partition in tokens if partition not in self._owners]
            self._tokens = tokens
            self._take_over(gained)

    def _take_over(self, partitions: list[int]) -> None:
        """Fence the earlier owners first: only then is their last checkpoint really the last."""
        ids = [self._topics.transactional_id(partition) for partition in partitions]
        opening = [self._senders.submit(Writer, self._topics.connection, id) for id in ids]
        self._writers |= {
            p: f.result() for p, f in zip(partitions, opening, strict=True) if not f.exception()
        }
        for opened in opening:
            opened.result()
        self._input = self._describe_input()
        self._commands.catch_up()
        if proposal := self._commands.proposal:
            self._job.settings.check_continues(proposal.settings, proposal.plan)
        if partitions:
            self._latest.catch_up(partitions)
        self._begin({partition: self._stored_state(partition) for partition in partitions})
        self._status.outage = None

    def _stored_state(self, partition: int) -> Checkpoint | None:
        try:
            stored = self._latest.stored.get(partition)
            return stored.checkpoint if stored else None
        except CorruptError:
            if self._commands.rollback and self._is_superseded(partition):
                return None
            raise

    def _is_superseded(self, partition: int) -> bool:
        """Whether a rollback that this partition has not applied replaces its checkpoint."""
        return (
            history.generation_of(self._cluster, self._reader, self._topics, partition)
            < self._commands.generation
        )

    def _begin(self, states: dict[int, Checkpoint | None]) -> None:
        """Go on from these states, or from where the latest rollback says."""
        job, rollback = self._job, self._commands.rollback
        origin = Origin(cluster_id=self._cluster.cluster_id, topic_id=self._input.topic_id)
        bounds = self._cluster.bounds(self._topics.input, states)
        bases = None
        for partition, stored in states.items():
            new = Checkpoint.new(
                job.settings,
                partition=partition,
                origin=origin,
                next_offset=bounds[partition].start,
            )
            state = stored or new
            if is_behind := bool(rollback and state.generation < rollback.generation):
                assert rollback
                bases = bases or history.bases(
                    self._cluster, self._reader, self._topics, rollback.to
                )
                base = bases[partition].checkpoint if partition in bases else new
                state = history.rolled_back(base, rollback)
            state = continued(state, job.settings)
            bridge_gap(state, self._topics, origin, bounds[partition], job.accept_gap)
            owner = Owner(self._topics, self._writers[partition], state, self._decoder)
            owner.end_offset = bounds[partition].stable_end
            owner.is_stored = (
                stored is not None
                and state.settings == stored.settings
                and state.origin == stored.origin
                and state.next_offset == stored.next_offset
            )
            owner.is_stored &= not is_behind
            owner.must_archive = is_behind or state.rewind is not None
            self._owners[partition] = owner
            self._group.seek(partition, state.next_offset)
            log.info(
                "Learning %s[%d] from offset %d.", self._topics.input, partition, state.next_offset
            )
        self._status.owners = dict(self._owners)

    def _release(self, partitions: list[int]) -> None:
        """Leave each partition's last state in the history too, as a version to return to."""
        owners = [self._owners[partition] for partition in partitions]
        for owner in owners:
            owner.must_archive |= not owner.is_archived
        self._commit(owner for owner in owners if owner.has_news or owner.must_archive)
        for owner in owners:
            owner.await_commit()

    def _describe_input(self) -> TopicInfo:
        if info := self._cluster.describe(self._topics.input):
            return info
        raise Unavailable(f"Topic {self._topics.input} is gone.")

    # What the whole model decides

    def _follow_commands(self) -> None:
        self._looked_s = time.monotonic()
        self._commands.catch_up()
        generation = self._commands.generation
        if behind := [p for p, o in self._owners.items() if o.state.generation < generation]:
            log.info("Rolling back, to begin generation %d.", generation)
            self._release(behind)
            self._begin({partition: self._owners[partition].state for partition in behind})

    def _agree(self, partition: Partition) -> Plan | None:
        if partition.proposal and not self._commands.proposal:
            owner = self._owners[partition.state.partition]
            owner.await_commit()
            proposal = Proposal(settings=self._job.settings, plan=partition.proposal)
            self._commands.send(owner.writer, proposal)
        if proposal := self._commands.proposal:
            self._job.settings.check_continues(proposal.settings, proposal.plan)
            return proposal.plan
        return None

    def _elsewhere(self) -> Iterable[Checkpoint]:
        stored = self._latest.stored.items()
        return [
            found.checkpoint
            for partition, found in stored
            if partition not in self._owners and found.is_whole
        ]

    # Learning

    def _fetch(self) -> None:
        """Keep the decoders busy with what comes next, while this thread learns."""
        owners = self._owners.values()
        if sum(len(owner.decoding) for owner in owners) >= _DECODED_AHEAD:
            return
        is_waiting = any(owner.state.awaited for owner in owners)
        is_busy = any(owner.decoding for owner in owners)
        is_due_soon = is_waiting or any(owner.has_news for owner in owners) or not owners
        try:
            news = self._group.poll(
                0 if is_busy else _WAITING_POLL_S if is_due_soon else _IDLE_POLL_S
            )
        except OffsetGap as gap:
            raise Unavailable(str(gap)) from None  # the next session names the gap, or bridges it
        for fetched in news:
            if owner := self._owners.get(fetched.partition):
                owner.end_offset = fetched.end_offset
                owner.decoding.append(self._decoders.submit(_decode, fetched, self._decoder))

    def _advance(self) -> None:
        owners = self._owners.values()
        for owner in owners:
            owner.await_commit(only_if_done=True)
        ready = [o for o in owners if o.decoding and o.decoding[0].done()]
        busy = [o.decoding[0] for o in owners if o.decoding]
        if busy and not ready:
            wait(
                busy,
                timeout=None if sum(len(o.decoding) for o in owners) >= _DECODED_AHEAD else 0.002,
                return_when=FIRST_COMPLETED,
            )
        for owner in owners:
            if owner.decoding and owner.decoding[0].done():
                owner.partition.unread.extend(owner.decoding.popleft().result())
        waiting = [owner.state.awaited for owner in owners if owner.state.awaited]
        if waiting and (others := set(range(waiting[0].partitions)) - self._owners.keys()):
            self._latest.catch_up(others & self._latest.stored.keys() or others)
        advance([owner.partition for owner in owners], self._agree, self._elsewhere, self._resumed)
        for partition, owner in self._owners.items():
            (self._group.pause if owner.partition.is_blocked else self._group.resume)(partition)
        self._check_learnable(SAMPLE_MESSAGES)

    def _resumed(self, partition: Partition) -> None:
        owner = self._owners[partition.state.partition]
        owner.must_archive = True
        self._commit([owner])

    def _check_learnable(self, at_least: int) -> None:
        """Stop, with nothing committed, if a new model's first messages are all of no use."""
        owners = self._owners.values()
        counts = [len(owner.state.held.values) for owner in owners]
        if self._is_begun() or max(counts, default=0) < max(at_least, 1):
            return
        if all(o.is_caught_up or n >= at_least for o, n in zip(owners, counts, strict=True)):
            self._latest.catch_up()
            if not self._is_begun():
                fullest = max(owners, key=lambda owner: len(owner.state.held.values))
                raise fullest.partition.sample(SAMPLE_MESSAGES).failure()

    def _is_begun(self) -> bool:
        """Whether there is a model: until some message can be learned, nothing is committed."""
        if self._commands.proposal or self._latest.stored:
            return True
        held = [owner.partition for owner in self._owners.values() if owner.state.held.values]
        return any(partition.sample(SAMPLE_MESSAGES).is_learnable for partition in held)

    # Publishing

    def _interval_s(self) -> float:
        """Longer where checkpoints are dear, but only while there is a backlog to spend time on."""
        is_behind = not all(owner.is_caught_up for owner in self._owners.values())
        affordable_s = (
            self._packing_s * len(self._owners) / (_CHECKPOINT_SHARE if is_behind else 0.3)
        )
        return max(
            self._job.checkpoint_interval_s, affordable_s * bool(self._job.checkpoint_interval_s)
        )

    def _commit(self, owners: Iterable[Owner]) -> None:
        for owner in owners:
            if not self._is_begun():
                return
            owner.await_commit()
            began_s = time.thread_time()
            owner.commit(self._group, self._input.partitions, self._senders)
            self._packing_s = time.thread_time() - began_s
            self._status.commits += 1

    def _is_finished(self) -> bool:
        if not self._job.until_idle:
            return False
        if not self._owners:
            return time.monotonic() - self._began_s > _UNASSIGNED_S
        if not all(o.is_caught_up and not o.state.awaited for o in self._owners.values()):
            return False
        bounds = self._cluster.bounds(self._topics.input, self._owners)
        self._follow_commands()
        for partition, owner in self._owners.items():
            owner.end_offset = bounds[partition].stable_end
        if not all(owner.is_caught_up for owner in self._owners.values()):
            return False
        self._check_learnable(at_least=0)
        return True


def _decode(fetched: Fetched, decoder: Decoder) -> list[Entry]:
    return [*entries_of(fetched.messages, decoder), Markers(fetched.next_offset)]
