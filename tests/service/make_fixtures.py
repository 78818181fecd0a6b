"""Writes what this version stores, for every later one to read.

Run `python -m tests.service.make_fixtures` when the number of the format goes up, and keep the
folders of earlier formats as they are.
"""

import json
from pathlib import Path

import polars as pl

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.log import entries_of
from streamsgd.engine.migration import FORMAT
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.settings import Settings
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.messages import Messages
from streamsgd.model.export import export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from streamsgd.model.report import report_of
from streamsgd.services.fit import Fitting
from streamsgd_producer.dataset import Dataset, Schedule
from tests.support.learners import rows
from tests.support.streams import Topic

FIXTURES = Path(__file__).parent / "fixtures"
OPTIMIZERS = {
    "second-order": {},
    "sgd": {"alpha": 0.01},
    "adaptive": {"optimizer": "adaptive"},
}
REPORTED = ("verdict", "rows_learned", "intercept", "coefficients", "scores", "predictions")
PROBES = [
    {"x": 1.5, "zone": "b", "gap": 2.0, "late": 3.0, "shop": "s3", "zone_id": 1},
    {"x": -1.0, "zone": "new", "shop": "t"},
    {},
]


def examples(count: int, seed: int = 0) -> list[dict]:
    """`y = 2x + 1`, and a category that tells nothing."""
    return [row | {"zone": "ab"[i % 2]} for i, row in enumerate(rows(count, seed))]


def with_a_rare_number(rows: list[dict]) -> list[dict]:
    return [row if i % 20 else row | {"late": i % 7} for i, row in enumerate(rows)]


def classified(count: int, seed: int = 0) -> list[dict]:
    return [row | {"y": "abc"[(row["y"] > 0) + (row["y"] > 2)]} for row in examples(count, seed)]


KINDS = {"terms": (examples, {"terms": "curve(x) + x*zone"}), "classes": (classified, {})}


def learned_on(state: Checkpoint, more: list[dict]) -> Checkpoint:
    messages = Messages.of([json.dumps(row).encode() for row in more])
    messages.offsets[:] = range(state.position.next_offset, state.position.next_offset + len(more))
    messages.timestamps_ms[:] = messages.offsets
    partition = Partition(state, Decoder())
    partition.unread.extend(entries_of(messages, Decoder()))
    advance([partition], first_proposal([partition]))
    return partition.state


def told_by(state: Checkpoint) -> dict:
    model = Published([state])
    predictions = Predictor(export_of(model)).predict_records(PROBES, impute=True).values
    return report_of(model).model_dump(mode="json") | {"predictions": predictions.tolist()}


def main() -> None:
    folder = FIXTURES / f"format-{FORMAT}"
    folder.mkdir(parents=True, exist_ok=True)
    reports = {}
    for name, options in OPTIMIZERS.items():
        settings = Settings(target="y", window=10, epoch_size=500, **options)
        with Dataset([pl.DataFrame(examples(500))]) as dataset:
            *_, model = Fitting(dataset, settings, Schedule(epochs=2))
        states = {
            "replay": model.checkpoints[0],
            "live": learned_on(Checkpoint.new(settings), examples(1200)),
            "provisional": learned_on(Checkpoint.new(settings), examples(20)),
            "sparse": learned_on(Checkpoint.new(settings), with_a_rare_number(examples(1200))),
        }
        for phase, state in states.items():
            (folder / f"{name}-{phase}.json.zst").write_bytes(state.to_bytes())
            told = told_by(state)
            reports[f"{name}-{phase}"] = {field: told[field] for field in REPORTED}
        if name == "second-order":
            export_of(Published([states["live"]])).save(folder / "export.json")
    for name, (rows_of, options) in KINDS.items():
        state = Topic(window=10, **options).send(rows_of(1200)).partitions[0].state
        (folder / f"{name}-live.json.zst").write_bytes(state.to_bytes())
        reports[f"{name}-live"] = {field: told_by(state)[field] for field in REPORTED}
        export_of(Published([state])).save(folder / f"export-{name}.json")
    (folder / "reports.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    main()
