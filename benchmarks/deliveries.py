"""Features of the generated deliveries, made by hand."""

import polars as pl

from streamsgd_producer.demo import TAGS


def by_hand(events: pl.DataFrame, learned: int) -> pl.DataFrame:
    """The features that someone who knew the truth would make for a learner of tables."""
    at = pl.col("placed_at").str.to_datetime(time_zone="UTC").dt
    is_learned = pl.int_range(pl.len()) < learned
    excess = pl.col("minutes") - events["minutes"][:learned].mean()
    earlier = [x.cum_sum().shift(fill_value=0) for x in (pl.col("excess"), pl.col("is_learned"))]
    events = events.with_columns(excess=excess * is_learned, is_learned=is_learned)
    return events.unnest("weather").select(
        "zone", "distance_km", "temp_c", "items", "minutes",
        courier=(earlier[0] / (earlier[1] + 20)).over("courier_id"),  # a shrunk mean
        rain=pl.col("rain").cast(pl.Float64),
        hour=at.hour() + at.minute() / 60,
        stairs=pl.col("note").str.contains("lift").cast(pl.Float64),
        **{tag: pl.col("tags").list.contains(tag).cast(pl.Float64) for tag in TAGS},
    )  # fmt: skip
