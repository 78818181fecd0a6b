"""Gives a partition's examples to its model, in a replay's epochs or as a live stream."""

from streamsgd.engine.checkpoint import Checkpoint, OpenEpoch
from streamsgd.engine.log import Batch, EpochStart
from streamsgd.engine.progress import Output
from streamsgd.engine.stream import LiveEpochs
from streamsgd.features.featurizer import Featurized
from streamsgd.learning.examples import Examples, Rows


class Training:
    """The model must have its learner before any of this is called."""

    def __init__(self, state: Checkpoint) -> None:
        self._state, self._model = state, state.model
        self._live_epochs = LiveEpochs(state)

    def begin_epoch(self, record: EpochStart, repeats: bool) -> None:
        model = self._model
        assert model.learner
        model.learner.begin_epoch(repeats, record.rows // record.partitions)
        model.scores.end_epoch(replaces=False)
        model.epoch, model.is_consensus = OpenEpoch(live=record.live), repeats

    def learn(self, encoded: Featurized, batch: Batch, output: Output) -> dict[int, str]:
        """Returns, by the table's row, why some of the examples were too absurd to learn."""
        if epoch := self._model.epoch:
            epoch.messages += len(batch.table.starts)
            self._update(encoded.examples, output)
        else:
            self._learn_live(encoded, batch, output)
        return {}

    def room_in_epoch(self) -> int:
        """How many live rows can come before more than an update follows one."""
        model, size = self._model, self._state.settings.epoch_size
        return 0 if model.is_consensus else size - 1 - model.stream.messages % size

    def count_learned(self, rows: int) -> None:
        """For live rows within that room, which a caller has given to the learner itself."""
        self._model.stream.messages += rows
        self._model.stream.rows += rows
        self._state.position.next_offset += rows
        self._state.position.rows_learned += rows

    def _learn_live(self, encoded: Featurized, batch: Batch, output: Output) -> None:
        """Learn rows that no replay sent. Their epochs are so many messages."""
        model, stream, size = self._model, self._model.stream, self._state.settings.epoch_size
        messages, start, done = len(batch.table.starts), 0, 0
        assert model.learner
        while start < messages:
            end = min(start + size - stream.messages % size, messages)
            upto = len(encoded.rows) if end == messages else int(encoded.rows.searchsorted(end))
            if upto > done:
                if model.is_consensus:
                    model.learner.go_live()
                    model.is_consensus = False
                self._update(encoded.examples.part(done, upto), output)
                stream.rows += upto - done
            stream.messages += end - start
            if stream.messages % size == 0 and (summary := self._live_epochs.end()):
                output.epochs.append(summary)
            start, done = end, upto

    def _update(self, examples: Examples, output: Output) -> None:
        learner, scores = self._model.learner, self._model.scores
        assert learner

        def note(rows: Rows) -> None:
            output.costs.append(scores.add(learner.loss.kind, rows))

        learner.learn(examples, self._state.features.late_roles, note)
