"""From winning a partition in the group to owning it. The order is what makes it exact:

1. Open a writer under the partition's transactional id. That fences every earlier owner, and
   settles its last transaction one way or the other.
2. Find where the commands and the state end, and wait until no open transaction hides any of it.
3. Read the commands and the checkpoint, which is now certain to be the last.
4. Apply the latest rollback, check the settings and that the log goes on from there, and apply
   the latest plan.
"""

from collections.abc import Mapping
from concurrent.futures import Executor

from streamsgd.engine.checkpoint import Checkpoint, Origin
from streamsgd.engine.partition import Partition
from streamsgd.formats.decoder import Decoder
from streamsgd.join.joiner import Joiner
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.writer import Writer
from streamsgd.services.learner.gaps import bridge_gap
from streamsgd.services.learner.job import LearnerJob
from streamsgd.services.learner.owner import Owner
from streamsgd.store import history
from streamsgd.store.barrier import ReadBarrier
from streamsgd.store.checkpoints import Stored
from streamsgd.store.model_store import ModelStore


class Takeover(Closing):
    def __init__(
        self,
        job: LearnerJob,
        store: ModelStore,
        decoder: Decoder,
        threads: Executor,
        joiner: Joiner | None,
    ) -> None:
        self._joiner = joiner
        self._job, self._store, self._decoder, self._threads = job, store, decoder, threads
        self._writers: dict[int, Writer] = {}
        self._claimed: set[int] = set()
        self._barrier: ReadBarrier | None = None

    def close(self) -> None:
        self.release(list(self._writers))

    @property
    def is_pending(self) -> bool:
        return bool(self._claimed)

    def claim(self, partitions: list[int]) -> None:
        topics = self._job.topics

        def fence(partition: int) -> None:
            self._writers[partition] = Writer(topics.connection, topics.transactional_id(partition))

        # All must have ended before one may raise, or a writer would be left open.
        fencing = [self._threads.submit(fence, partition) for partition in partitions]
        for error in [future.exception() for future in fencing]:
            if error:
                raise error
        if partitions:
            self._claimed.update(partitions)
            self._barrier = self._store.barrier(self._writers[partitions[0]])

    def release(self, partitions: list[int]) -> None:
        self._claimed.difference_update(partitions)
        list(self._threads.map(Writer.close, [self._writers.pop(p) for p in partitions]))

    def completed(self) -> list[Owner]:
        """Owners of the claimed partitions, once it is safe. Other partitions need not wait."""
        if not (self._claimed and self._barrier and self._barrier.is_reached()):
            return []
        claimed, self._claimed = sorted(self._claimed), set()
        stored = self._store.stored(claimed, self._barrier)
        return self.owners_from({p: self._unpacked(p, stored.get(p)) for p in claimed})

    def _unpacked(self, partition: int, stored: Stored | None) -> Checkpoint | None:
        if stored is None:
            return None
        rollback = None if stored.is_intact else self._store.commands.rollback
        if rollback and rollback.generation > history.last_generation(self._store, partition):
            return None  # a rollback that is still to be applied does not need it
        return stored.checkpoint

    def owners_from(self, states: Mapping[int, Checkpoint | None]) -> list[Owner]:
        """Go on from these states, or from where the latest rollback and plan say."""
        job, store, rollback = self._job, self._store, self._store.commands.rollback
        topic_id = store.describe_input().topic_id
        origin = Origin(cluster_id=store.cluster.cluster_id, topic_id=topic_id)
        bounds = store.cluster.bounds(job.topics.input, states)

        def new(partition: int) -> Checkpoint:
            start = bounds[partition].start
            return Checkpoint.new(
                job.settings,
                partition=partition,
                origin=origin,
                next_offset=start,
                first_offset=start,
            )

        starts = {p: stored or new(p) for p, stored in states.items()}
        generations = {p: start.position.generation for p, start in starts.items()}
        if rollback and (behind := [p for p in starts if generations[p] < rollback.generation]):
            bases = history.bases(store, rollback.to, behind)
            for p in behind:
                starts[p] = rollback.applied_to(bases[p].checkpoint if p in bases else new(p))
                starts[p].keep_decisions(states[p])
        owners = []
        for p, start in starts.items():
            state = self._under_our_settings(start)
            bridge_gap(state.position, job.topics.input, origin, bounds[p], job.accept_gap)
            partition = self._under_the_plan(state, bounds[p].start)
            owner = Owner(job.topics, self._writers[p], partition, stored=states[p])
            owner.end_offset = bounds[p].stable_end
            is_behind = generations[p] < owner.position.generation
            owner.must_archive = is_behind or owner.position.rewind is not None
            owners.append(owner)
        return owners

    def _under_the_plan(self, state: Checkpoint, log_start: int) -> Partition:
        commands, partition = (
            self._store.commands,
            Partition(state, self._decoder, joiner=self._joiner),
        )
        state.position.generation = commands.generation
        if commands.proposal and commands.plan and commands.plan != state.features.plan:
            self._job.settings.check_continues(commands.proposal.settings, commands.plan)
            partition.replan(commands.plan, log_start)
        return partition

    def _under_our_settings(self, stored: Checkpoint) -> Checkpoint:
        settings, state = self._job.settings, stored.clone()
        has_only_waited = stored.join and not (
            stored.join.outcomes.matches.counts or stored.features.plan
        )
        if has_only_waited and settings != stored.settings:  # perhaps by a wrong key
            at = stored.position
            return Checkpoint.new(
                settings,
                partition=at.partition,
                origin=at.origin,
                next_offset=at.first_offset,
                first_offset=at.first_offset,
            )
        settings.check_continues(stored.settings, self._store.commands.plan or stored.features.plan)
        state.settings = settings.model_copy(update={"loss": settings.loss or stored.settings.loss})
        return state
