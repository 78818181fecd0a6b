"""A learner between two outages. Nothing in memory outlives it: the next one reloads it all."""

import logging
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from streamsgd.engine import replanning
from streamsgd.engine.log import EpochEnd
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.reader import GroupReader
from streamsgd.services.learner.agreement import Agreement
from streamsgd.services.learner.idle import IdleCheck
from streamsgd.services.learner.intake import Intake
from streamsgd.services.learner.job import LearnerJob, Status
from streamsgd.services.learner.labels.joining import Joining
from streamsgd.services.learner.owner import Owner
from streamsgd.services.learner.takeover import Takeover
from streamsgd.store.following import decoder_for
from streamsgd.store.model_store import ModelStore

log = logging.getLogger(__name__)

_SENDERS = 8
_COMMANDS_S = 1.0  # between looks for commands
_IDLE_WAIT_S, _SHORT_WAIT_S = 0.25, 0.02
# The most of its time that a learner spends on checkpoints, with a backlog and without.
_SHARE_BEHIND, _SHARE_CAUGHT_UP = 0.04, 0.3
_BEHIND_S = 1.0  # between checkpoints with a backlog, when the model is out of date anyway
_MOST_REJECTED_BYTES = 32 * 2**20  # beyond which learning waits for them to be sent
_SENDING_S = 0.002  # an allowance for what a transaction costs on the client's own threads


class Session:
    def __init__(self, job: LearnerJob, status: Status, closing: ExitStack) -> None:
        topics, decoder = job.topics, decoder_for(job.topics)
        self._job, self._status = job, status
        self._owners: dict[int, Owner] = {}
        self._tokens: dict[int, int] = {}
        self._store = closing.enter_context(ModelStore(topics))
        self._senders = closing.enter_context(ThreadPoolExecutor(_SENDERS, "commit"))
        self._group = closing.enter_context(
            GroupReader(topics.connection, topics.prefix, topics.input)
        )
        self._joining = None
        if job.settings.labels:
            self._joining = closing.enter_context(Joining(job, self._store, decoder, self._owners))
        joiner = self._joining.joiner if self._joining else None
        self._takeover = closing.enter_context(
            Takeover(job, self._store, decoder, self._senders, joiner)
        )
        self._intake = closing.enter_context(Intake(self._group, decoder, self._owners))
        self._agreement = Agreement(job.settings, self._store, decoder, self._owners)
        self._idle = IdleCheck(self._store, self._owners)
        self._last_end: EpochEnd | None = None
        self._commands_s = -_COMMANDS_S

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set() and not self._is_finished():
            self._status.alive_s = time.monotonic()
            self._follow_assignment()
            self._choose_terms()
            self._follow_commands()
            self._intake.deliver(self._patience_s())
            self._learn()
            if self._joining:
                self._joining.step()
            self._commit_those_due()
        self._save(self._owners.values())

    # Which partitions are ours, and in which generation

    def _follow_assignment(self) -> None:
        tokens, before = self._group.assignment(), self._tokens
        if tokens != before:
            self._tokens = tokens
            self._give_up([p for p in before if before[p] != tokens.get(p)])
            self._takeover.claim([p for p in tokens if tokens[p] != before.get(p)])
        self._begin(self._takeover.completed())

    def _give_up(self, partitions: list[int]) -> None:
        leaving = [self._owners.pop(p) for p in partitions if p in self._owners]
        self._status.owners = dict(self._owners)
        # If a new owner has fenced us already, it learns the same again, to the same bits.
        with suppress(Unavailable):
            self._save(leaving)
        self._takeover.release(partitions)

    def _choose_terms(self, at_once: bool = False) -> bool:
        if is_sent := self._agreement.choose_terms(at_once):
            self._commands_s = -_COMMANDS_S
        return is_sent

    def _follow_commands(self) -> None:
        if time.monotonic() - self._commands_s < _COMMANDS_S:
            return
        commands = self._store.commands
        commands.catch_up()
        self._agreement.check_settings()
        self._commands_s, self._status.outage = time.monotonic(), None
        owners = self._owners.values()
        if behind := [o for o in owners if o.position.generation < commands.generation]:
            if commands.rollback and commands.rollback.generation == commands.generation:
                log.info("Rolling back, to begin generation %d.", commands.generation)
            elif commands.plan:
                what = replanning.news_of(commands.plan)
                log.info("A new plan begins generation %d: %s.", commands.generation, what)
            self._save(behind)  # so that it can be undone
            self._begin(self._takeover.owners_from({o.number: o.state for o in behind}))

    def _begin(self, owners: list[Owner]) -> None:
        for owner in owners:
            self._owners[owner.number] = owner
            self._group.seek(owner.number, owner.position.next_offset)
            place = f"{self._job.topics.input}[{owner.number}]"
            log.info("Learning %s from offset %d.", place, owner.position.next_offset)
        if owners and self._joining:
            self._joining.welcome(owners)
        if owners:
            self._status.owners, self._status.outage = dict(self._owners), None

    # Learning

    def _patience_s(self) -> float:
        """How long to wait for messages, which is not long if something else is about to happen."""
        if self._joining and self._joining.is_behind:
            return 0.0
        is_expecting = any(o.state.model.awaited or o.has_news for o in self._owners.values())
        is_expecting &= self._agreement.is_begun
        is_expecting |= bool(self._joining and self._job.until_idle)
        return _SHORT_WAIT_S if is_expecting or self._takeover.is_pending else _IDLE_WAIT_S

    def _learn(self) -> None:
        agreement, partitions = self._agreement, [o.partition for o in self._owners.values()]
        advance(partitions, agreement.plan_for, agreement.peers_elsewhere, self._resumed)
        agreement.tell_late_categories()
        if agreement.propose_revision():
            self._commands_s = -_COMMANDS_S
        agreement.give_up_hopeless_epochs()
        agreement.check_learnable()

    def _resumed(self, partition: Partition) -> None:
        """Publish an epoch's outcome at once: a replay and other learners are waiting for it."""
        assert partition.state.model.consensus
        if (end := partition.state.model.consensus.end) != self._last_end:
            # The outcome before this one is about to be overwritten. No partition may need it
            # again after a crash, so all must have committed it.
            for owner in self._owners.values():
                owner.await_commit()
            self._last_end = end
        owner = self._owners[partition.state.position.partition]
        owner.must_archive = True
        self._commit(owner)

    # Publishing

    def _commit_those_due(self) -> None:
        interval_s, owners = self._interval_s(), self._owners.values()
        for owner in owners:
            owner.gather_rejections()
        if sum(owner.rejected_bytes for owner in owners) > _MOST_REJECTED_BYTES:
            self._save([owner for owner in owners if owner.rejected_bytes], archive=False)
        for owner in owners:
            if not owner.is_sending() and owner.is_due(interval_s):
                self._commit(owner)

    def _interval_s(self) -> float:
        """Longer than asked with a backlog, or where checkpoints are dear. Zero is obeyed."""
        asked_s, owners = self._job.checkpoint_interval_s, self._owners.values()
        cost_s = sum(owner.packing_s + _SENDING_S for owner in owners if owner.has_news)
        if all(owner.is_caught_up or self._is_waiting(owner) for owner in owners):
            return asked_s and max(asked_s, cost_s / _SHARE_CAUGHT_UP)
        return asked_s and max(asked_s, _BEHIND_S, cost_s / _SHARE_BEHIND)

    def _is_waiting(self, owner: Owner) -> bool:
        """For labels that are yet to come, which is no backlog."""
        is_read = bool(self._joining and self._joining.has_read_all)
        return is_read and owner.partition.awaited_row_ms is not None

    def _save(self, owners: Collection[Owner], archive: bool = True) -> None:
        """Commit and wait. To `archive` is to leave each state in the history too."""
        for owner in owners:
            owner.must_archive |= archive and not owner.is_archived
            if owner.has_news or owner.must_archive:
                self._commit(owner)
        for owner in owners:
            owner.await_commit()

    def _commit(self, owner: Owner) -> None:
        if self._agreement.is_begun:
            owner.commit(self._group, self._senders)
            self._status.commits += 1

    def _is_finished(self) -> bool:
        if not self._job.until_idle or self._takeover.is_pending:
            return False
        if self._joining and not self._joining.is_idle:
            return False
        if not self._idle.is_reached_here() or self._choose_terms(at_once=True):
            return False
        self._agreement.check_learnable(more_may_come=False)
        return self._idle.is_reached_elsewhere()
