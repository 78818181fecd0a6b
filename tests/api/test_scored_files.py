"""A cell means what it meant in the file that was learned, whatever is around it."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import polars as pl
import pytest

from streamsgd.engine.settings import Settings
from streamsgd.errors import UsageError
from streamsgd.model.export import export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.scored import as_csv
from streamsgd.services.fit import Fitting
from streamsgd.sources import Source, files
from streamsgd_producer.dataset import Dataset, Schedule


def written(path, rows, form="csv"):
    """The rows, whose first is the header, as a source."""
    path.unlink(missing_ok=True)
    header, *body = rows
    if form == "json":
        path.write_text("\n".join(json.dumps(dict(zip(header, r, strict=True))) for r in body))
    elif form == "parquet":
        pl.DataFrame(body, header, orient="row").write_parquet(path)
    elif form == "sql":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"CREATE TABLE t ({','.join(header)})")
            database.executemany(f"INSERT INTO t VALUES ({','.join('?' * len(header))})", body)
        return Source(str(path), "SELECT * FROM t")
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=";" if form == "semicolons" else ",").writerows(rows)
    return Source(str(path))


@pytest.fixture
def learn(tmp_path):
    def learn(targets, keeps_notation=True, **settings):
        """A model for which each cell of `v` is worth its target."""
        rows = [(cell, n, y + n) for n in range(30) for cell, y in targets.items()]
        with Dataset.of(written(tmp_path / "learned", [("v", "n", "y"), *rows])) as dataset:
            *_, model = Fitting(dataset, Settings(target="y", **settings), Schedule())
        export = export_of(model)
        for feature in (*export.numbers.values(), *export.categories.values()):
            feature.notation = feature.notation if keeps_notation else None
        return Predictor(export)

    return learn


def scored(predictor, source):
    """Each row's prediction or reason, and what was raised at the end."""
    texts, problem = [], ""
    try:
        for text in as_csv(source, predictor, intervals=False, impute=False):
            texts += [text]
    except UsageError as error:
        problem = str(error)
    rows = csv.DictReader(io.StringIO("".join(texts)))
    return [row["unscored_reason"] or float(row["prediction"]) for row in rows], problem


@pytest.fixture
def score(tmp_path):
    def score(predictor, cells, form="csv"):
        return scored(
            predictor, written(tmp_path / "new", [("v", "n"), *((c, 0) for c in cells)], form)
        )

    return score


CODES = {"A1": 10, "1.10": 20, "1.1": 30, "2.50": 40, "007": 50, "7": 60, "1e3": 70, "1000": 80}
ZONES = {"7": 10, "8": 20, "1000": 60, "NA": 70}
ZONE_CELLS = {"7": 10, "7.0": 10, " 8 ": 20, "1e3": 60, "NA": 70, "-": 70, "": 70, "007": 30}
AS_CATEGORIES = {"categorical": ["v"]}
KINDS = {  # what is learned, with which settings, and what cells are then worth
    "NA among words": ({"DE": 10, "NA": 20, "ZA": 60}, {}, {"NA": 20, "?": 30, "": "missing"}),
    "codes": (CODES, AS_CATEGORIES, CODES | {"2.5": 45}),
    "codes, with no notation": (CODES, AS_CATEGORIES | {"keeps_notation": False}, CODES),
    "signed codes": ({"+49": 1, "049": 2, "49": 3}, AS_CATEGORIES, {"+49": 1, "049": 2, "49": 3}),
    "zeros": ({"007": 10, "7": 20, "NA": 30}, {}, {"007": 10, "7": 20, "n/a": 30}),
    "numbers as categories": (ZONES, AS_CATEGORIES, ZONE_CELLS | {"1,000": 60}),
    "the same, with no notation": (ZONES, AS_CATEGORIES | {"keeps_notation": False}, ZONE_CELLS),
    "decimal commas as categories": ({"1,5": 1, "2,50": 2}, AS_CATEGORIES, {"1,50": 1, "2,5": 2}),
    "spellings": ({"north": 1, "Total": 2}, {}, {"North.": 1, " NORTH": 1, "Total": 2}),
    "booleans": ({"TRUE": 1, "FALSE": 2}, {}, {"true": 1, "False": 2}),
    "booleans as numbers": ({"0": 0, "1": 1, "2": 2}, {}, {"TRUE": 1, "false": 0}),
    "thousands points": (
        {"1.250.000": 1_250_000, "900": 900, "3.000": 3000},
        {},
        {"25.000": 25_000, "25,000": 25, "1.200,5": 1200.5, "1 234,567": 1234.567, "7": 7},
    ),
    "money": (
        {"$1,200.50": 1200.5, "$3": 3, "$40": 40},
        {},
        {"$1,200": 1200, "1.250": 1.25, "($2)": -2, "€5": 'learned in "$"', "NA": "missing"},
    ),
    "units": (
        {"1 kg": 1, "2 kg": 2, "4 kg": 4},
        {},
        {"3 kg": 3, "3": 3, "007": 7, "3 lb": 'learned in "kg"', "x": "not a", "inf": "beyond"},
    ),
    "no mark": ({"1": 1, "2": 2, "4": 4}, {}, {"1,250": "--decimal", "12,5": 12.5, "2.5": 2.5}),
    "points of both kinds": ({"1,5": 1.5, "2": 2, "4": 4}, {}, {"2.5": 2.5, "2.500": 2500}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_cell_means_the_same_alone_and_among_others_in_any_format(
    learn, score, monkeypatch, kind
):
    targets, settings, worths = KINDS[kind]
    predictor, cells = learn(targets, **settings), list(worths)
    alone = [score(predictor, [cell])[0][0] for cell in cells]
    for found, worth in zip(alone, worths.values(), strict=True):
        assert worth in found if isinstance(worth, str) else found == pytest.approx(worth, abs=0.01)
    for form in ("csv", "json", "parquet", "sql"):
        assert score(predictor, cells, form)[0] == alone
    monkeypatch.setattr(files, "BLOCK_BYTES", 41)
    assert score(predictor, cells * 9)[0] == alone * 9


@pytest.mark.parametrize("spelling", ["{}", "{}.10"])
def test_hashed_labels_are_filed_as_they_were_in_learning(learn, score, spelling):
    targets = {spelling.format(n): 10 * n for n in range(1, 9)}
    is_codes = spelling != "{}"
    predictor = learn(targets | ({"A1": 0} if is_codes else {}), max_categories=3, **AS_CATEGORIES)
    assert predictor.export.categories["v"].hash_buckets
    assert score(predictor, ["7.10" if is_codes else "7.0"])[0] == pytest.approx([70], abs=2)


@pytest.mark.parametrize("form", ["json", "sql"])
def test_a_typed_number_has_no_notation_even_beside_text(learn, score, form):
    predictor = learn({"1,5": 1.5, "2": 2, "4": 4})
    for cells, expected in ([1.125], [1.125]), ([1.125, "1.125"], [1.125, 1125]):
        assert score(predictor, cells, form)[0] == pytest.approx(expected)


def test_a_point_between_semicolons_needs_a_learned_mark(learn, score):
    targets = {"1.5": 1.5, "2": 2, "4": 4}
    assert score(learn(targets), ["1.250"], "semicolons") == ([pytest.approx(1.25)], "")
    forgetful = learn(targets, keeps_notation=False)
    assert score(forgetful, ["1.250"]) == ([pytest.approx(1.25)], "")
    assert '"v" is "1.250", which may have' in score(forgetful, ["1.250"], "semicolons")[1]


def test_a_file_with_the_other_mark_is_faulted_only_if_the_mark_mattered(learn, score):
    predictor = learn({"1.5": 1.5, "2": 2, "4": 4})
    assert score(predictor, ["12,5"], "semicolons") == ([pytest.approx(12.5)], "")
    _, problem = score(predictor, ["12,5", "1,250"], "semicolons")
    assert all(part in problem for part in ('"12,5"', '"1,250"', "--decimal"))


def test_a_column_that_the_model_does_not_use_stops_nothing(learn, tmp_path):
    source = written(tmp_path / "new", [("v", "n", "note", "y"), (3, 0, "1,234", "$5")])
    lines = "".join(as_csv(source, learn({"1": 1, "2": 2, "4": 4}), False, False)).splitlines()
    assert lines[1].startswith('3,0,"1,234",5,')


def test_an_unseen_label_is_named_once(learn, score, monkeypatch, caplog):
    predictor = learn({"DE": 10, "NA": 20})
    monkeypatch.setattr(files, "BLOCK_BYTES", 41)
    score(predictor, ["DE", "", "de"] * 20)
    assert caplog.messages == ['In "v", the model has not seen "de".']


def test_a_first_row_of_codes_is_not_taken_for_units(learn, tmp_path):
    predictor = learn(CODES, categorical=["v", "n"])
    source = written(tmp_path / "new", [("v", "n"), ("A1", "x"), *[("7", "1")] * 5])
    assert len(scored(predictor, source)[0]) == 6


def test_change_events_are_scored_and_deletes_are_named(learn, tmp_path):
    predictor, row = learn({"DE": 10, "NA": 20}), {"v": "NA", "n": 0}
    events = [{"op": "d", "before": row}, {"op": "c", "after": row}]
    for count in (1, 2):
        (path := tmp_path / "new").write_text("\n".join(map(json.dumps, events[:count])))
        expected = ["the row holds nothing to score.", pytest.approx(20)]
        assert scored(predictor, Source(str(path)))[0] == expected[:count]
