import polars as pl

from streamsgd.sources.spellings import as_learned
from streamsgd_producer.dataset import Dataset


def test_spellings_of_one_word_are_one_category_and_short_codes_stay_apart(caplog):
    zones = ["north", "north", "North", "north.", "\uff4eorth", "south"]
    with Dataset([pl.DataFrame({"zone": zones, "unit": ["mW", "MW"] * 3})]) as dataset:
        assert dataset.columns["zone"].common == {"north": 5, "south": 1}
        assert dataset.columns["unit"].common == {"MW": 3, "mW": 3}
    assert 'In "zone", "North" is read as "north".' in caplog.text


def test_rows_to_score_take_the_spelling_that_was_learned():
    scored = as_learned(pl.Series(["NORTH", "south", "East", None]), ["north", "south"])
    assert scored.to_list() == ["north", "south", "East", None]
