import io
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from streamsgd import Model
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.writer import Writer
from streamsgd.model.export import Export
from streamsgd.model.predictor import Predictor
from streamsgd.model.scored import as_csv
from streamsgd.services.scorer import Scorer, ScorerJob
from streamsgd.sources import Source
from streamsgd.store.topics import Topics
from tests.api.support import COMMAND, rows_for, streamsgd
from tests.support.clients import consume, eventually, produce

pytestmark = pytest.mark.slow

ROWS = rows_for("logistic", 5000)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    pl.DataFrame(ROWS).write_csv(folder / "rows.csv")
    streamsgd("fit", folder / "rows.csv", "--target", "y", "-o", folder / "model.json")
    return folder / "rows.csv", folder / "model.json"


def answers_in(servers, topic):
    return [json.loads(message.value()) for message in consume(servers, topic)]


def test_a_file_gets_to_predictions_in_two_commands(files):
    rows, model = files
    found = pl.read_csv(
        io.StringIO(streamsgd("predict", rows, "--model", model, "--intervals", "--explain").stdout)
    )
    assert found.select("a", "b", "y", "zone").to_dicts() == ROWS
    np.testing.assert_array_equal(found["prediction"], Model.load(model).predict_many(ROWS))
    assert ((found["predicted_label"] == "yes") == (found["prediction"] > 0.5)).all()
    assert found["prediction"].is_between(found["prediction_low"], found["prediction_high"]).all()
    totals = found.select("^contribution_.*$").sum_horizontal()
    np.testing.assert_allclose(1 / (1 + np.exp(-totals)), found["prediction"])


def test_a_misspelt_column_is_refused_in_one_line(files, tmp_path):
    (path := tmp_path / "new.csv").write_text("a,b,zome\n1,2,z0\n")
    done = streamsgd("predict", path, "--model", files[1], status=2)
    assert pl.read_csv(io.StringIO(done.stdout))["prediction"].to_list() == [None]
    assert done.stderr.count("\n") == 1
    assert 'row 1: "zone" is missing' in done.stderr and "--impute" in done.stderr


def test_one_unusable_cell_costs_one_row_and_the_exit_status(files, tmp_path):
    rows = pl.DataFrame(ROWS * 2).cast(pl.String)
    rows[7000, "a"] = "tall"
    rows.write_csv(path := tmp_path / "new.csv")
    done = streamsgd("predict", path, "--model", files[1], "--intervals", status=2)
    assert done.stderr.count("\n") == 1
    assert '1 of 10,000 rows. The first is row 7,001: "a" is "tall", not a number.' in done.stderr
    found = pl.read_csv(io.StringIO(done.stdout), infer_schema_length=None)
    assert found.row(7000)[4:] == (None, None, None, None, '"a" is "tall", not a number.')
    expected = Model.load(files[1]).predict_many(ROWS * 2)
    others = found.filter(pl.col("unscored_reason").is_null())
    np.testing.assert_array_equal(others["prediction"], np.delete(expected, 7000))


def test_the_model_file_keeps_the_decimal_mark_and_the_option_overrules_it(tmp_path):
    learned, new, model = (tmp_path / name for name in ("learned.csv", "new.csv", "model.json"))
    learned.write_text("x,y\n" + "".join(f"{n}.250.000,{n}250\n" for n in range(1, 30)))
    new.write_text("x\n25.000\n")
    streamsgd("fit", learned, "--target", "y", "-o", model)
    Model.load(model).save(model)
    for option, expected in ((), 25), (("--decimal", "."), 0.025):
        found = pl.read_csv(
            io.StringIO(streamsgd("predict", new, "--model", model, *option).stdout)
        )
        assert found["prediction"].item() == pytest.approx(expected, abs=1e-3)


def test_a_closed_pipe_is_no_error(files):
    arguments = [*COMMAND, "predict", files[0], "--model", files[1]]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_each_message_is_answered_once_through_a_failed_commit_and_a_restart(
    files, bootstrap_servers, connection, topic, monkeypatch
):
    out, commit, commits = f"{topic}.out", Writer.commit, []

    def failing_once(writer):
        commits.append(writer)
        if len(commits) == 2:
            writer._confirm(down_to_bytes=0)  # so that the broker holds uncommitted answers
            raise Unavailable("The broker went away.")
        commit(writer)

    monkeypatch.setattr(Writer, "commit", failing_once)
    produce(bootstrap_servers, topic, [*ROWS[:100], b"{", None, {"a": 1}, ROWS[0]], partitions=2)
    job = ScorerJob(
        Topics(connection, topic), out, Predictor(Export.load(files[1])), until_idle=True
    )
    Scorer(job).run(threading.Event())
    assert len(consume(bootstrap_servers, out, isolation="read_uncommitted")) > 101

    produce(bootstrap_servers, topic, ROWS[100:200], partitions=2, transaction="commit")
    streamsgd(
        "predict", "--from-topic", topic, "--to-topic", out, "--model", files[1], "--until-idle",
        "--explain", "--keep", "zone, a", "--bootstrap-servers", bootstrap_servers,
    )  # fmt: skip
    sent = {(m.partition(), m.offset()): m.value() for m in consume(bootstrap_servers, topic)}
    answers, rejected = (answers_in(bootstrap_servers, name) for name in (out, job.own.rejected))
    places = [(record["partition"], record["offset"]) for record in answers + rejected]
    assert sorted(places) == sorted(place for place, value in sent.items() if value)
    assert len(rejected) == 2 and '"b" is missing' in rejected[1]["reason"]
    scored = [json.loads(sent[place]) for place in places[: len(answers)]]
    expected = Model.load(files[1]).predict_many(scored).tolist()
    assert [answer["prediction"] for answer in answers] == expected
    assert all(answers[-1][name] == scored[-1][name] for name in ("zone", "a"))
    parts = Model.load(files[1]).explain(scored[-1])
    assert {name: answers[-1][f"contribution_{name}"] for name in parts} == parts


def test_a_kept_name_that_is_misspelt_or_taken_stops_before_any_answer(
    files, bootstrap_servers, connection, topic
):
    out, predictor = f"{topic}.out", Predictor(Export.load(files[1]))
    produce(bootstrap_servers, topic, [ROWS[0] | {"id": 2**63 - 1}, {"id": 1}, ROWS[1]])
    job = ScorerJob(Topics(connection, topic), out, predictor, until_idle=True)
    for name, cause in ("idd", 'Did you mean "id"'), ("offset", 'its own "offset"'):
        with pytest.raises(UsageError, match=cause):
            Scorer(replace(job, keep=(name,))).run(threading.Event())
    Scorer(replace(job, keep=("id",))).run(threading.Event())
    assert [answer["id"] for answer in answers_in(bootstrap_servers, out)] == [2**63 - 1, None]


def test_of_a_file_only_the_kept_columns_are_written(files):
    source, predictor = Source(location=str(files[0])), Predictor(Export.load(files[1]))
    assert next(as_csv(source, predictor, False, False, keep=["zone", "a"])).startswith(
        "zone,a,pred"
    )
    with pytest.raises(UsageError, match='Did you mean "zone"'):
        next(as_csv(source, predictor, False, False, keep=["zome"]))


def test_scoring_follows_the_live_model(bootstrap_servers, connection, topic):
    asked, out, stop = f"{topic}.asked", f"{topic}.out", threading.Event()

    def teach(slope):
        produce(
            bootstrap_servers, topic, [{"x": i % 13, "y": slope * (i % 13)} for i in range(1500)]
        )
        streamsgd(
            "learn", "--topic", topic, "--target", "y", "--alpha", "0.05", "--until-idle",
            "--bootstrap-servers", bootstrap_servers,
        )  # fmt: skip

    def answer_of(version):
        produce(bootstrap_servers, asked, [{"x": 10}])
        answers = answers_in(bootstrap_servers, out)
        return next((a for a in answers if a["model_version"] == version), None)

    teach(2)
    produce(bootstrap_servers, asked, [])
    produce(bootstrap_servers, out, [])
    scorer = Scorer(ScorerJob(Topics(connection, asked), out, Topics(connection, topic)))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(scorer.run, stop)
        try:
            before = eventually(lambda: answer_of("g0-1500"))
            teach(-2)
            after = eventually(lambda: answer_of("g0-3000"))
        finally:
            stop.set()
        running.result()
    assert (before["prediction"], after["prediction"]) == pytest.approx((20, -20), abs=0.5)
    assert Model.from_topic(topic, bootstrap_servers).predict_one({"x": 10}) == after["prediction"]


def test_a_model_without_rows_answers_nothing(
    files, bootstrap_servers, connection, topic, tmp_path, caplog
):
    asked, out, stop = f"{topic}.asked", f"{topic}.out", threading.Event()
    where = "--topic", topic, "--bootstrap-servers", bootstrap_servers

    def roll_back(version, mode):
        streamsgd("rollback", *where, "--to", version, mode)
        streamsgd("learn", *where, "--target", "y", "--until-idle")

    produce(bootstrap_servers, topic, [{"x": i % 13, "y": 2 * (i % 13)} for i in range(1500)])
    streamsgd("learn", *where, "--target", "y", "--until-idle")
    produce(bootstrap_servers, asked, [{"x": 1}])
    produce(bootstrap_servers, out, [])
    job = ScorerJob(Topics(connection, asked), out, Topics(connection, topic))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(Scorer(job).run, stop)
        try:
            eventually(lambda: answers_in(bootstrap_servers, out))
            roll_back("g0-0", "--skip")
            eventually(lambda: "has learned no row" in caplog.text)
            produce(bootstrap_servers, asked, [{"x": 10}])
            for command in ("predict", files[0]), ("export", "-o", tmp_path / "model.json"):
                assert "has learned no row" in streamsgd(*command, *where, status=1).stderr
            with pytest.raises(StreamsgdError, match="has learned no row"):
                Scorer(job).run(stop)
            roll_back("g0-1500", "--relearn")
            eventually(lambda: len(answers_in(bootstrap_servers, out)) == 2)
        finally:
            stop.set()
        running.result()
    assert [a["prediction"] for a in answers_in(bootstrap_servers, out)] == pytest.approx([2, 20])


def test_a_damaged_state_is_named(files):
    with pytest.raises(StreamsgdError, match="`state` is damaged"):
        Export.load(files[1]).model_copy(update={"state": "abc"}).checkpoint()


def test_a_second_scorer_takes_over_and_the_first_gives_way(
    files, bootstrap_servers, connection, topic
):
    out, stop = f"{topic}.out", threading.Event()
    produce(bootstrap_servers, topic, ROWS[:10])
    produce(bootstrap_servers, out, [])
    job = ScorerJob(Topics(connection, topic), out, Predictor(Export.load(files[1])))
    twin = replace(job, until_idle=True)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(Scorer(job).run, stop)
        try:
            eventually(lambda: answers_in(bootstrap_servers, out))
            Scorer(twin).run(stop)
            produce(bootstrap_servers, topic, ROWS[10:20])
            with pytest.raises(StreamsgdError, match="taken over"):
                first.result(timeout=60)
        finally:
            stop.set()
    Scorer(twin).run(threading.Event())
    assert [answer["offset"] for answer in answers_in(bootstrap_servers, out)] == list(range(20))
