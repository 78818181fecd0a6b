import polars as pl
import pytest

from streamsgd.formats.text import as_numbers


@pytest.mark.parametrize("cells", [["a", "b", None], ["a", " 2 ", "True", "1.5", None, "false"]])
def test_recurring_text_gives_the_numbers_that_it_gives_singly(cells):
    few, few_words = as_numbers(pl.Series("x", cells))
    many, words = as_numbers(pl.Series("x", cells * 5000))
    assert (many.name, many.to_list()) == ("x", few.to_list() * 5000)
    assert (words % len(cells)).tolist() == few_words.tolist() * 5000
