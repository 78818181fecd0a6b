import pytest

from streamsgd.errors import UsageError
from streamsgd.learning.terms import Axis, Term, Terms
from streamsgd.terms.text import Written, columns_in, parsed, text_of


def term(*columns):
    axes = [
        Axis(column=c, knots=(0, 1)) if c != "zone" else Axis(column=c, labels=("a",))
        for c in columns
    ]
    return Term(axes=tuple(axes), strengths=(1,))


def test_a_text_names_curves_crosses_and_derived_columns():
    assert parsed(' curve(km)+km * "the zone" + hour(order.at)*größe + "the zone"*km') == (
        Written(("km",), is_curve=True),
        Written(("the zone", "km")),
        Written(("hour(order.at)", "größe")),
    )
    assert columns_in("km*zone + words(note) + curve(km)") == ["km", "zone", "words(note)"]
    assert columns_in("auto") == columns_in("linear") == []


def test_naming_a_column_again_keeps_its_curve():
    assert parsed("curve(km) + km") == parsed("km + curve(km)") == (Written(("km",), True),)


def test_categories_go_without_saying():
    terms = Terms(
        terms=(term("zone"), term("km"), term("hour(at)"), term("km", "zone")), cycles=("hour(at)",)
    )
    assert text_of(terms) == "curve(km) + hour(at) + km*zone"
    assert text_of(Terms(terms=(term("zone"),))) == "zone"
    assert text_of(Terms(bags=("items(tags)",))) == "items(tags)"
    assert text_of(Terms()) == "linear"


@pytest.mark.parametrize(
    "name",
    ["a b", "a+b*c", 'say "x"', "log(x)", "curve", "auto", "", "hour(a b)", "\\", "\x1b\n", "1"],
)
def test_any_name_is_read_back(name):
    text = text_of(Terms(terms=(term(name), term(name, "km"))))
    assert text.isprintable()
    assert parsed(text) == (Written((name,), True), Written((name, "km")))


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("km +", "a column is missing at the end"),
        ("curve(km", r'"\)" is missing at the end'),
        ("curv(km)", 'no function "curv". Did you mean "curve"'),
        ("fixed acidity", 'not "acidity". A name with spaces or signs goes in double quotes'),
        ("km, zone", r'expected "\+" or "\*", not ","'),
        ('"km', "expected a column"),
        ("km*km", "crossed with itself"),
        ("curve(km)*zone", "a cross is of columns"),
        ("zone*curve(km)", "a term by itself"),
        ("auto + km*zone", "auto can only be the whole text"),
        ("a*b*c*d*e", "can have 4 columns"),
    ],
)
def test_a_mistake_is_named(text, mistake):
    with pytest.raises(UsageError, match=mistake):
        parsed(text)
