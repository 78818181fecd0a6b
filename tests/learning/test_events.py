"""Raw events as features: times, words and items."""

import io
import json
from datetime import UTC, date, datetime, timedelta

import fastavro
import numpy as np
import polars as pl
import pytest

from streamsgd import Model, sources
from streamsgd.engine.planning import Sample
from streamsgd.engine.settings import Settings, validated
from streamsgd.errors import UsageError
from streamsgd.features.bags import items, words
from streamsgd.features.encoder import Encoder
from streamsgd.features.plan import decide
from streamsgd.features.times import NoTimeError, moment
from streamsgd.formats import format
from streamsgd.formats.avro.schema import Schema
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.json.writing import messages_of
from streamsgd.formats.lists import list_cell, list_cells
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import table_of
from streamsgd.model.export import Export
from streamsgd.model.predictor import Predictor
from streamsgd.model.scored import as_csv
from streamsgd.sources import Source
from streamsgd_producer.dataset import Dataset

LAST = datetime(2024, 12, 31, 14, 30, tzinfo=UTC)  # a Tuesday, and day 365 of a leap year
LAST_PARTS = {"hour(f)": 14.5, "season(f)": 365.0, "weekday(f)": ["Tue"]}
MOMENTS = [LAST - timedelta(hours=7.3 * n) for n in range(200)][::-1]


def decoded(records):
    return Decoder().decode(Messages.of([json.dumps(record).encode() for record in records]))


def planned(values, name="f", **options):
    settings = Settings(target="y", **{"terms": "auto"} | options)
    table = table_of({name: value, "x": 1.5, "y": n / 7} for n, value in enumerate(values))
    return settings, Sample(table, settings).plan


def features(settings, plan, table):
    """For each row its derived numbers and its labels, or why it is rejected."""
    found = Encoder(settings, plan, {}, plan.numbers).encode(table)
    rows, examples = {row: fault.reason for row, fault in found.faults.items()}, found.examples
    for i, row in enumerate(found.rows.tolist()):
        numbers = zip(plan.numbers, examples.numbers[i].tolist(), strict=True)
        rows[row] = {name: value for name, value in numbers if value == value and name != "x"}
        for code in examples.codes[examples.bounds[i] : examples.bounds[i + 1]].tolist():
            column, label = examples.features[code]
            rows[row].setdefault(column, []).append(label)
    return [rows[row] for row in range(table.rows)]


def read(values, cell, name="f", **options):
    """What a model that began with these values makes of one more."""
    [row] = features(*planned(values, name, **options), table_of([{name: cell, "x": 1, "y": 1}]))
    return row if isinstance(row, str) else {n.replace(name, "f"): v for n, v in row.items()}


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S+05:30", "%Y-%m-%d %H:%M:%S.%f", "%Y%m%dT%H%M%SZ", "%m/%d/%Y %H:%M",
        "%d/%m/%y %I:%M:%S %p", "%d.%m.%Y %H:%M", "%d %b %Y, %H:%M", "%B %d, %Y at %I:%M%p",
        "%a, %d %b %Y %H:%M:%S GMT", "%d/%b/%Y:%H:%M:%S -0700", "%Y/%m/%d %H:%M", "%F %T UTC",
        "%a %b %d %H:%M:%S %Y", "%a %b %d %T +0000 %Y", "%Y年%m月%d日 %H:%M",
    ],
)  # fmt: skip
def test_a_time_is_read_as_people_and_programs_write_it(form):
    texts = [at.strftime(form) for at in MOMENTS]
    assert read(texts, texts[-1]) == read(texts, LAST.isoformat()) == LAST_PARTS


@pytest.mark.parametrize("form", ["%Y%m%d%H%M%S", "%Y%m%d%H%M"])
def test_the_digits_of_a_date_and_its_clock_are_a_time(form):
    numbers = [int(at.strftime(form)) for at in MOMENTS]
    assert read(numbers, numbers[-1]).items() >= LAST_PARTS.items()


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("name", ["ts", "createdAt", "zzz"])
def test_epoch_numbers_are_read_by_magnitude(unit, name):
    numbers = [int(at.timestamp()) * unit for at in MOMENTS]
    assert read(numbers, numbers[-1], name).items() >= LAST_PARTS.items()


@pytest.mark.parametrize(
    "day",
    [
        lambda at: at.date(),
        lambda at: f"{at:%F} 00:00",
        lambda at: int(f"{at:%Y%m%d}"),
        lambda at: int(at.timestamp() // 86_400),
        lambda at: (at.date() - date(1899, 12, 30)).days,
    ],
)
def test_a_date_has_no_hour(day):
    days = [*map(day, MOMENTS)]
    assert read(days, days[-1], "ship_date") == {"season(f)": 365.0, "weekday(f)": ["Tue"]}


def test_amounts_ids_and_durations_are_no_times():
    random = np.random.default_rng(0)
    billions = random.integers(1.3e9, 2e9, 300).tolist()
    durations = random.lognormal(20, 1, 300).round().tolist()
    columns = {"revenue": billions, "order_id": sorted(billions), "time_ns": durations}
    columns["sales_per_day"] = random.uniform(15_000, 25_000, 300).round(2).tolist()
    kinds = [planned(values, name)[1].roles[name].kind for name, values in columns.items()]
    assert kinds == ["number", "ignored", "number", "number"]


def test_the_time_zone_moves_what_has_an_offset_and_is_checked():
    in_tokyo = {"hour(f)": 1.5, "season(f)": 0.0, "weekday(f)": ["Wed"]}
    for cell in ("2024-12-31T17:30:00+01:00", LAST.timestamp() + 7200, "2025-01-01 01:30"):
        assert read(MOMENTS, cell, timezone="Asia/Tokyo") == in_tokyo
    with pytest.raises(UsageError, match=r'--timezone: "tokyo" is no IANA .* "Asia/Tokyo"'):
        validated(Settings, {"target": "y", "terms": "auto", "timezone": "tokyo"})


def test_what_is_no_time_is_rejected_and_a_marker_is_missing():
    assert read(MOMENTS, "soon") == '"f" is "soon", not a time'
    assert read(MOMENTS, 12) == '"f" is 12, not a time'
    assert "the day or the month first" in read(MOMENTS, "01/02/2024")
    assert "have the month first" in read([f"{at:%m/%d/%Y}" for at in MOMENTS], "31/12/2024")
    assert read(MOMENTS, "N/A") == read(MOMENTS, None) == {}
    for cell in (
        "2024-02-30",
        "14:05",
        float("inf"),
        "1e400",
        "1,2,30",
        "0001-01-01T00:00+14:00x",
        "[]",
    ):
        with pytest.raises(NoTimeError):
            moment(cell, "epoch", UTC)


def test_an_ambiguous_date_gives_only_its_hour_and_says_why():
    texts = [f"0{n % 9 + 1}/0{n % 7 + 1}/2024 14:30" for n in range(100)]
    first_day = [f"01/01/2024 09:{n:02}" for n in range(60)]
    assert read(texts, texts[1]) == read(first_day, "01/02/2024 14:30") == {"hour(f)": 14.5}
    assert read([*MOMENTS, "01/02/2024"], LAST) == LAST_PARTS
    assert read(["09:15", "2:30 pm"], "2:30 pm") == {"hour(f)": 14.5}
    assert "the day or the month first" in planned(texts)[1].roles["f"].note("f", has_terms=True)


def test_connects_schema_tells_times_that_their_names_do_not():
    types = {"a": "io.debezium.time.Date", "b": "io.debezium.time.MicroTimestamp"}
    schema = {"fields": [{"field": name, "name": kind} for name, kind in types.items()]}
    payloads = [{"a": 400 + n, "b": 10**15 - n * 10**9, "y": n / 3} for n in range(20)]
    table = decoded({"schema": schema, "payload": payload} for payload in payloads)
    plan = Sample(table, Settings(target="y", terms="auto")).plan
    assert plan.cycles == {"season(a)": 366, "hour(b)": 24, "season(b)": 366}
    assert Sample(table, Settings(target="y")).plan.numbers == ["a", "b"]


def test_avros_arrays_and_times_are_read():
    types = {
        "a": {"type": "int", "connect.name": "io.debezium.time.Date"},
        "b": ["null", {"type": "long", "logicalType": "timestamp-micros"}],
        "c": {"type": "array", "items": "string"},
        "y": "double",
    }
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    schema, body = {"type": "record", "name": "r", "fields": fields}, io.BytesIO()
    fastavro.schemaless_writer(body, schema, {"a": 6, "b": LAST, "c": ["z", "k"], "y": 0.5})
    table = format.decoded(Schema((json.dumps(schema),)), Messages.of([body.getvalue()] * 3))
    settings = Settings(target="y", terms="auto")
    row = features(settings, Sample(table, settings).plan, table)[0]
    assert [row[name] for name in ("season(a)", "hour(b)", "items(c)")] == [6, 14.5, ["k", "z"]]


def test_written_terms_decide_which_fields_are_times_and_texts():
    serials = [45657.0 - n for n in range(50)]
    parts = {"f": 45657.0, "season(f)": 365.0, "weekday(f)": ["Tue"]}
    assert read(serials, 45657, terms="weekday(f)") == parts
    assert read(["yes", "no"], "Yes please", terms="words(f)") == {"words(f)": ["please", "yes"]}
    assert read(MOMENTS, LAST, terms="curve(x)") == read([["a"]], ["a"], terms="curve(x)") == {}


def test_a_file_of_events_is_replayed_whole(tmp_path):
    rows = [f'{at:%d.%m.%Y %R};"[""a"", ""b""]";{n},25' for n, at in enumerate(MOMENTS)]
    (tmp_path / "csv").write_text("\n".join(["f;tags;y", *rows]))
    lists = [{"f": at, "tags": ["a", "b"], "y": n + 0.25} for n, at in enumerate(MOMENTS)]
    pl.DataFrame(lists).write_parquet(tmp_path / "parquet")
    settings = Settings(target="y", terms="auto")
    for name in ("csv", "parquet"):
        with Dataset.of(source := Source(str(tmp_path / name))) as dataset:
            plan, _ = decide(dataset.columns, settings, None, whole=True)
        table = Decoder().decode(messages_of(pl.concat(sources.read(source))))
        more = {"items(tags)": ["a", "b"], "trend(f)": pytest.approx(LAST.timestamp() / 86_400)}
        assert features(settings, plan, table)[-1] == LAST_PARTS | more


def test_words_of_any_script():
    assert words("No LIFT, flat 12345; no lift! 4k ab12cd") == ["no", "lift", "flat", "#", "4k"]
    assert words("STRAẞE café") == words("strasse cafe\u0301") == ["strasse", "café"]
    assert words("जल्दी आओ। ok👍") == ["जल्दी", "आओ", "ok", "👍"]
    assert set(words("请快点。ok")) == {"请", "快", "点", "请快", "快点", "ok"}
    assert len(words(" ".join(chr(0x4E00 + n) for n in range(5000)))) == 256


def test_items_of_any_list():
    lists = [["b", "a", "b"], ("b", "a"), np.array(["b", "a"]), [["b"], [None, "a", 0.5]]]
    texts = [*map(list_cell, lists), '["b", "a"]', "['b', 'a']", "{b,a}"]
    assert [*map(items, texts)] == [["b", "a"]] * 7
    assert items(list_cell([{"sku": "A", "n": 2.0, "price": 9.5}, True])) == [
        "n=2",
        "sku=A",
        "true",
    ]
    for rows in ([["a", None], [], None], [[1.0, 0.5, np.nan]], [[{"k": 1}]], [[True]], [[7]]):
        expected = [None if row is None else list_cell(row) for row in rows]
        assert list_cells(pl.Series(rows)).to_list() == expected


def test_text_is_told_from_ids_and_categories():
    random = np.random.default_rng(0)
    draws, notes = (
        random.integers(10**9, size=500),
        ["", "leave at door", "gate code {}", "flat {}"],
    )
    columns = {
        "note": [notes[n % 4].format(n) for n in draws],
        "order": [f"web-order-{n}" for n in draws],
        "token": [f"{n:08x}-{n * 7 % 65536:04x}-{n * 11 % 65536:04x}" for n in draws],
        "courier": [f"courier no {n % 3000}" for n in draws],
        "job": [["Never worked", "Works for the state"][n % 2] for n in draws],
        "tags": [["a", "b"][: n % 3] for n in draws],
    }
    plans = {name: planned(values, name)[1] for name, values in columns.items()}
    kinds = [plan.roles[name].kind for name, plan in plans.items()]
    assert kinds == ["words", "ignored", "ignored", "category", "category", "items"]
    assert plans["note"].bags == ["words(note)"]


def test_a_linear_model_leaves_them_out_and_names_the_remedy():
    for values in (MOMENTS, [[str(n)] for n in range(99)], [f"gate code {n}" for n in range(99)]):
        role = planned(values, terms=None)[1].roles["f"]
        assert role.kind == "ignored" and "--terms auto" in role.note("f", has_terms=False)
    assert read([["a"], ["b"]], ["c"], terms=None, categorical=["f"]) == {"f": ["[]"]}


def test_a_rows_features_do_not_depend_on_its_batch_or_its_format():
    random = np.random.default_rng(0)
    vocabulary = ["ring", "twice", "door", "gate", "lift", "é", "快点"]
    records = [
        {
            "at": [at.isoformat(), at.timestamp(), "never"][(n % 50 == 7) + 2 * (n == 99)],
            "note": " ".join(random.choice(vocabulary, n % 6)) if n % 31 else n,
            "tags": random.choice(vocabulary, n % 4).tolist() + [10**30] * (n % 9 == 0),
            "y": n / 7,
        }
        for n, at in enumerate(MOMENTS)
    ]
    settings, table = Settings(target="y", terms="auto"), decoded(records)
    plan = Sample(table, settings).plan
    together = features(settings, plan, table)
    assert plan.bags == ["words(note)", "items(tags)"] and together[31]["words(note)"] == ["31"]
    assert together == [features(settings, plan, table_of([record]))[0] for record in records]
    assert together[90:120] == features(settings, plan, table[90:120])


def deliveries(rows, seed=0):
    """With their minutes, but for noise."""
    random, notes = np.random.default_rng(seed), ["", "ring {} twice", "no lift, flat {}"]
    for second, note, kind in random.integers([60 * 86_400, 99_999, 4], size=(rows, 3)).tolist():
        at = LAST - timedelta(seconds=second)
        event = {"at": at, "note": notes[note % 3].format(note), "tags": ["old", "bulky"][:kind]}
        rush = 4 * np.cos(second * 2 * np.pi / 86_400) + 3 * (at.weekday() == 6)
        yield event | {"km": kind / 3}, rush + 5 * (note % 3 == 2) + 2 * (kind > 1)


def learned(events):
    model, noise = Model(target="y", terms="auto"), np.random.default_rng(0)
    for event, minutes in events:
        model.learn_one(event, minutes + noise.normal(0, 0.3))
    return model


@pytest.mark.slow
def test_a_model_file_scores_raw_events_as_its_model_does(tmp_path):
    model, (events, minutes) = learned(deliveries(1500)), zip(*deliveries(50, 1), strict=True)
    expected = [model.predict_one(event) for event in events]
    assert np.abs(np.subtract(expected, minutes)).max() < 0.6
    assert model.predict_one({"at": LAST, "km": 0}) == pytest.approx(4, abs=0.6)
    with pytest.raises(UsageError, match=r'^"at" is missing'):
        model.predict_one({"km": 0})
    model.save(tmp_path / "model")
    predictor, frame = Predictor(Export.load(tmp_path / "model")), pl.DataFrame(events)
    frame.write_parquet(tmp_path / "parquet")
    frame.write_ndjson(tmp_path / "lines")
    written = pl.col("at").dt.to_string("%d.%m.%Y %T"), "{" + pl.col("tags").list.join(",") + "}"
    frame.with_columns(written[0], tags=written[1]).write_csv(tmp_path / "csv")
    for name in ("parquet", "lines", "csv"):
        text = "".join(as_csv(Source(str(tmp_path / name)), predictor, False, False))
        assert pl.read_csv(io.StringIO(text))["prediction"].to_list() == pytest.approx(expected)


@pytest.mark.slow
def test_late_fields_give_their_words_items_and_weekday():
    early = [({"km": n % 4 / 3}, 0.0) for n in range(1100)]
    late = [(e, m) for e, m in deliveries(800) if e["note"]]
    model = learned([*early, *late])
    report = model.report()
    assert [report.columns[n].kind for n in ("at", "note", "tags")] == ["time", "words", "items"]
    assert any("only its weekday" in note for note in report.notes)
    plain = {"km": 1, "at": LAST, "note": "ring 1000 twice", "tags": ["old"]}
    more = model.predict_one(plain | {"note": "no lift, flat 1000"}) - model.predict_one(plain)
    assert more == pytest.approx(5, abs=0.6)
