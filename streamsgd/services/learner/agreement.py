"""What a learner's partitions settle with those of other learners: the plan, and epoch ends."""

import time
from collections.abc import Mapping

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.epochs import consensus_at
from streamsgd.engine.log import EpochEnd
from streamsgd.engine.partition import Partition
from streamsgd.engine.planning import SAMPLE_MESSAGES
from streamsgd.engine.settings import Settings
from streamsgd.features.plan import Plan
from streamsgd.formats.decoder import Decoder
from streamsgd.services.learner.choosing import TopicChooser
from streamsgd.services.learner.owner import Owner
from streamsgd.store.commands import Command, LateCategories, Proposal, Revision
from streamsgd.store.model_store import ModelStore

_PEERS_S = 0.01  # between looks at the other learners' checkpoints
_MOST_TOLD = 200  # names, which must fit in one message
_BENEFIT_OF_DOUBT_S = 5.0  # in which another learner may find a message to begin the model with


class Agreement:
    def __init__(
        self, settings: Settings, store: ModelStore, decoder: Decoder, owners: Mapping[int, Owner]
    ) -> None:
        self._settings, self._store, self._owners = settings, store, owners
        self._commands = store.commands
        self._chooser = TopicChooser(settings, store, decoder, owners)
        self._has_learnable = False
        self._doubted_s: float | None = None
        self._peers: list[Checkpoint] = []
        self._peers_s = -_PEERS_S

    # The beginning

    @property
    def is_begun(self) -> bool:
        """Whether there is a model: nothing is committed until a row is learnable or waits."""
        if not (self._commands.proposal or self._commands.enrolled or self._has_learnable):
            holding = (o.partition for o in self._owners.values() if o.state.features.held.values)
            self._has_learnable = any(p.sample(SAMPLE_MESSAGES).is_learnable for p in holding)
            self._has_learnable |= any(
                o.state.join and o.join.waiting.rows and o.partition.awaited_row_ms
                for o in self._owners.values()
            )
            return self._has_learnable
        return True

    def check_learnable(self, more_may_come: bool = True) -> None:
        """Stop, with nothing committed, if a new model's first messages are all of no use."""
        if self.is_begun or not self._owners:
            return
        held = {owner: len(owner.state.features.held.values) for owner in self._owners.values()}
        fullest = max(held, key=held.__getitem__)
        if held[fullest] < (SAMPLE_MESSAGES if more_may_come else 1):
            return
        if not all(owner.is_caught_up or held[owner] >= SAMPLE_MESSAGES for owner in held):
            return
        self._doubted_s = self._doubted_s or time.monotonic()
        is_alone = len(self._owners) == self._store.describe_input().partitions
        if is_alone or time.monotonic() - self._doubted_s > _BENEFIT_OF_DOUBT_S:
            raise fullest.partition.sample(SAMPLE_MESSAGES).failure()

    # The plan

    def check_settings(self) -> None:
        if proposal := self._commands.proposal:
            self._settings.check_continues(proposal.settings, self._commands.plan)

    def plan_for(self, partition: Partition) -> Plan | None:
        """The model's plan, if there is one. If not, this partition's proposal may become it."""
        if partition.proposal and not self._commands.proposal:
            self.choose_terms(at_once=True)
        if partition.proposal and not (self._commands.proposal or self._chooser.awaits_replay):
            owner = self._owners[partition.state.position.partition]
            self._send(owner, Proposal(settings=self._settings, plan=partition.proposal))
        self.check_settings()
        return self._commands.plan_of(partition.state.position.generation)

    def choose_terms(self, at_once: bool = False) -> bool:
        """If the topic has grown enough for that. Tells whether a command was sent.

        If another learner's came first, this one is void, and the next look goes by that plan.
        """
        commands, owner = self._commands, next(iter(self._owners.values()), None)
        if not (owner and (plan := self._chooser.due_plan(at_once))):
            return False
        if commands.proposal:
            self._send(owner, Revision(generation=commands.generation + 1, plan=plan))
        else:
            self._send(owner, Proposal(settings=self._settings, plan=plan))
        return True

    def propose_revision(self) -> bool:
        """Of a plan that a partition has disproved. Tells whether a new generation is to begin.

        If another's command came first, this one finds the same again under that plan.
        """
        commands = self._commands
        for owner in self._owners.values():
            if owner.position.generation < commands.generation:
                return True
            owner.partition.heed(commands.late_categories)
            if plan := owner.partition.revision:
                self._send(owner, Revision(generation=commands.generation + 1, plan=plan))
                return True
        return False

    def tell_late_categories(self) -> None:
        """Each partition types a late field for itself, and another may have seen only digits."""
        commands = self._commands
        for owner in self._owners.values():
            fields = sorted(owner.state.features.late_categories() - commands.late_categories)
            if fields and owner.position.generation == commands.generation:
                told = LateCategories(generation=commands.generation, fields=fields[:_MOST_TOLD])
                self._send(owner, told)

    def _send(self, owner: Owner, command: Command) -> None:
        owner.await_commit()
        self._commands.send(owner.writer, command)

    # A replay's epoch ends

    def peers_elsewhere(self) -> list[Checkpoint]:
        """What other learners have committed for the partitions that ours are waiting for."""
        if time.monotonic() - self._peers_s > _PEERS_S:
            ends = filter(None, (owner.state.model.awaited for owner in self._owners.values()))
            others = set(range(max(end.partitions for end in ends))) - self._owners.keys()
            found = self._store.readable(others).values()
            generation = self._commands.generation
            self._peers = [s.checkpoint for s in found if s.head.generation == generation]
            self._peers_s = time.monotonic()
        return [peer for peer in self._peers if peer.position.partition not in self._owners]

    def give_up_hopeless_epochs(self) -> None:
        """Don't wait at an epoch's end that another partition has gone past without seeing it."""
        states = [owner.state for owner in self._owners.values()]
        for state in states:
            if state.model.epoch and (end := state.model.awaited):
                known = [*self.peers_elsewhere(), *states]
                generation = state.position.generation
                peers = [peer for peer in known if peer.position.generation == generation]
                is_missed = any(self._has_missed(peer, end, state) for peer in peers)
                if is_missed and not consensus_at(end, peers):
                    state.model.epoch.end = None

    def _has_missed(self, peer: Checkpoint, end: EpochEnd, waiting: Checkpoint) -> bool:
        ours, theirs, consensus = waiting.position, peer.position, waiting.model.consensus
        if theirs.partition >= end.partitions:
            return False
        if later := peer.model.awaited:  # retention or a rollback has taken this end from its log
            # Replays under different names count their epochs apart, so it may just be behind.
            is_behind = consensus and consensus.end.run_id == later.run_id
            return later.epoch > end.epoch and (later.run_id == end.run_id or not is_behind)
        if not (rollback := self._commands.rollback):
            return False
        # With no later epoch to show it, only the rollback can tell what it has skipped.
        was_sent_before = ours.next_offset <= rollback.skip_offset(ours.partition)
        skip_offset = rollback.skip_offset(theirs.partition)
        has_skipped = rollback.to.offset(theirs.partition) < skip_offset <= theirs.next_offset
        return was_sent_before and has_skipped
