import gzip
import io
import sys

import numpy as np
import polars as pl
import pytest

from streamsgd.errors import StreamsgdError
from streamsgd.sources import Source, files, read

CLEAN = "x,price,city\n1,1200.5,New York\n2,-3.25,Zürich\n3,,Paris\n"
ROWS = [(1, 1200.5, "New York"), (2, -3.25, "Zürich"), (3, None, "Paris")]
BODY = CLEAN.partition("\n")[2]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "comma and space": CLEAN.replace("New York", '"New York"').replace(",", ", "),
    "spaces": '# x price city\n 1  1200.5\t"New York"\n 2 -3.25 Zürich \n 3 ? Paris\n',
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Sales report,,\n\n" + CLEAN,
    "units": "x,price,city\n,EUR,\n" + BODY,
    "empty rows": CLEAN.replace("\n2", "\n\n  \n2") + ",,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("\n2", "\nx,price,city\n2"),
    "total": CLEAN + "Total,1197.25,\n",
    "marker": CLEAN.replace("3,,", "3,#N/A,"),
    "accounts": CLEAN.replace("1200.5", '"$1,200.50"').replace("-3.25", "($3.25)"),
    "decimal comma": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return pl.concat(read(Source(str(path), **options)), how="vertical_relaxed")

    return load


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_a_table_gives_the_same_rows(load, form):
    frame = load(FORMS[form])
    assert (frame.columns, frame.rows()) == (["x", "price", "city"], ROWS)


def test_gzip_is_read_from_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    assert pl.concat(read(Source("-"))).rows() == ROWS


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "NA", "NaN", "-"], [1, None, None, None]),
        (["1.5", "oops", "NA", "$2"], ["1.5", "oops", None, "2"]),
        (["1.5", "1e999", "nan"], ["1.5", "inf", None]),
        ([" EU ", "NA", "?", ""], ["EU", "NA", "?", None]),
        (["10001"] * 300 + ["02139"], ["10001"] * 300 + ["02139"]),
        (["1"] * 300 + ["2.5"], [1] * 300 + [2.5]),
        (["1 234.567", "1'000"], [1234.567, 1000]),
        (['"1 234,567"', '"1,234e2"'], [1234.567, 123.4]),
        (["TRUE", "False"], ["true", "false"]),
        (["3 days", "2 weeks"], ["3 days", "2 weeks"]),
    ],
)
def test_a_column_keeps_its_meaning(load, cells, values):
    assert load("n,v\n" + "".join(f"1,{cell}\n" for cell in cells))["v"].to_list() == values


def test_floats_are_correctly_rounded(load):
    rng = np.random.default_rng(0)
    cells = [f"{x:.22e}" for x in rng.normal(size=2000) * 10.0 ** rng.integers(-300, 300, 2000)]
    assert load("v\n" + "\n".join(cells))["v"].to_list() == [float(cell) for cell in cells]


@pytest.mark.parametrize(
    ("content", "options", "names"),
    [
        (BODY, {}, ["c1", "c2", "c3"]),
        ("Report,,\n" + BODY, {}, ["c1", "c2", "c3"]),
        (CLEAN, {"header": False}, ["c1", "c2", "c3"]),
        (CLEAN, {"expected": ("Price",)}, ["x", "Price", "city"]),
        (",a,a\n1,2,3\n", {}, ["c1", "a", "a_2"]),
        ("2019,2020\n1,2\n", {"expected": ("2020",)}, ["2019", "2020"]),
        ("2019,2020\n1,2\n", {"header": True}, ["2019", "2020"]),
        ("a:b\n1:2\n", {"separator": ":"}, ["a", "b"]),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, ["x", "price", "city"]),
    ],
)
def test_columns_are_named_as_the_user_would_name_them(load, content, options, names):
    assert load(content, **options).columns == names


@pytest.mark.parametrize(("mark", "value"), [(".", 1234), (",", 1.234)])
def test_the_decimal_option_settles_an_ambiguous_number(load, mark, value):
    assert load("a;b\n1;1,234\n", decimal=mark).rows() == [(1, value)]


REFUSALS = {
    "is empty": "\n",
    "no rows": "a,b\n",
    "line 3.* 1 fields, not 2": "a,b\n1,2\n3\n5,6\n",
    "line 3.* 3 fields, not 2": "a,b\n1,2\n3,4,5\n5,6\n",
    "line 3.*never closed": 'a,b\n1,2\n3,"4\n5,6\n',
    'line 3.*"1,234".*--decimal': 'a,b\n1,2\n3,"1,234"\n',
    'line 2.*"250.000".*--decimal': "a;b\n80;250.000\n",
    "line 3.*--encoding": CLEAN.encode("cp1252"),
    "Excel": b"PK\x03\x04",
    "cut short": gzip.compress(CLEAN.encode())[:-12],
    "limit of 10,000": "1," * 20_000 + "1\n",
    "limit of 4 MiB": "x" * (5 << 20),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(load, cause):
    with pytest.raises(StreamsgdError, match=cause):
        load(REFUSALS[cause])


@pytest.mark.parametrize(("name", "cause"), [("", "directory"), ("absent", "no such file")])
def test_a_wrong_path_is_refused(tmp_path, name, cause):
    with pytest.raises(StreamsgdError, match=cause):
        list(read(Source(str(tmp_path / name))))


@pytest.mark.parametrize("block_bytes", [101, 257, 1000])
def test_block_boundaries_change_nothing(load, monkeypatch, block_bytes):
    monkeypatch.setattr(files, "BLOCK_BYTES", block_bytes)
    text = "n,note\r\n" + "".join(f'{n},"é,\r\n""{n}"""\r\n' for n in range(100))
    assert load(text).rows() == [(n, f'é,\n"{n}"') for n in range(100)]
    with pytest.raises(StreamsgdError, match="line 202"):
        load(text + "1,2,3\n")


def test_a_column_of_codes_stays_text_in_the_blocks_that_follow(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 2000)
    cells = ["15"] * 1000 + ["015"] + ["15"] * 2000
    (file := tmp_path / "codes.csv").write_text("n,code\n" + "".join(f"1,{c}\n" for c in cells))
    is_text = [chunk["code"].dtype == pl.String for chunk in read(Source(str(file)))]
    assert is_text == sorted(is_text)
    assert sum(is_text) > 2


@pytest.mark.parametrize("cells", [["a", "b", ""], [" a ", "TRUE", "u\u0308", " ", "", "7"]])
def test_recurring_words_mean_in_a_long_file_what_they_do_in_a_short_one(load, cells):
    body = "".join(f"1.5,{cell},word\n" for cell in ["x", "y", "z", *cells])
    assert (
        load("n,cell,other\n" + body * 2000).rows() == load("n,cell,other\n" + body).rows() * 2000
    )


@pytest.mark.parametrize(
    ("name", "shape", "text_columns"),
    [
        ("SOCR-HeightWeight.csv", (25_000, 3), 0),
        ("winequality-white.csv", (4_898, 12), 0),
        ("housing.csv", (20_640, 10), 1),
        ("diamonds.csv", (53_940, 10), 3),
        ("insurance.csv", (1_338, 7), 3),
        ("abalone.data", (4_177, 9), 1),
        ("auto-mpg.data", (398, 9), 1),
        ("adult.data", (32_561, 15), 9),
        ("elec.csv", (45_312, 7), 0),
        ("Longley.dat", (16, 7), 0),
    ],
)
def test_public_tables_are_read_whole(data_dir, name, shape, text_columns):
    frame = pl.concat(read(Source(str(data_dir / name))))
    assert (frame.shape, frame.dtypes.count(pl.String)) == (shape, text_columns)


@pytest.mark.parametrize(("skipped", "first_name"), [(59, "y"), (60, "c1")])
def test_longley_is_read_with_or_without_its_header(load, data_dir, skipped, first_name):
    frame = load((data_dir / "Longley.dat").read_bytes().split(b"\n", skipped)[-1])
    assert (frame.shape, frame[first_name][0]) == ((16, 7), 60323)
