"""Generated delivery events, as an application would send them."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

NOISE = 3.0  # minutes, which is the least RMSE that any model can have
_START, _DAYS, _COURIERS, _ZONES = datetime(2026, 10, 1, tzinfo=UTC), 28, 3000, 12
_NOTES = [
    "",
    "leave at door",
    "call on arrival",
    "gate code {}",
    "ring {} twice",
    "no lift, flat {}",
]
_TAGS = {"fragile": 0.0, "bulky": 5.0, "priority": -3.0}


def deliveries(rows: int, seed: int = 0) -> pl.DataFrame:
    """In order of time."""
    random = np.random.default_rng(seed)
    seconds = np.sort(random.integers(_DAYS * 86_400, size=rows))
    hour, rain = seconds % 86_400 / 3600, (random.random(_DAYS * 24) < 0.3)[seconds // 3600]
    courier, zone, note, items = random.integers(
        [_COURIERS, _ZONES, len(_NOTES), 7], size=(rows, 4)
    ).T
    km, tagged = random.lognormal(1, 0.7, rows).round(2), random.random((rows, len(_TAGS))) < 0.2
    minutes = (
        12 + 9 * np.sqrt(km) + 8 * (km > 8) + items / 2
        + 8 * np.exp(-((hour - 12.5) ** 2) / 2) + 12 * np.exp(-((hour - 18.5) ** 2) / 3)
        + random.normal(0, 3, _ZONES)[zone] + rain * random.uniform(0, 14, _ZONES)[zone]
        + random.normal(0, 2, _COURIERS)[courier]
        + 4 * (note == len(_NOTES) - 1) + tagged @ list(_TAGS.values())
    )  # fmt: skip
    weather = pl.DataFrame({"rain": rain, "temp_c": random.normal(14, 5, rows).round(1)})
    return pl.DataFrame({
        "order_id": [f"o-{row}" for row in range(rows)],
        "placed_at": [(_START + timedelta(seconds=s)).isoformat() for s in seconds.tolist()],
        "courier_id": [f"c{each}" for each in courier],
        "zone": [f"z{each}" for each in zone],
        "distance_km": km,
        "weather": weather.to_struct(),
        "items": items + 1,
        "note": [_NOTES[each].format(random.integers(99_999)) for each in note],
        "tags": [[tag for tag, has in zip(_TAGS, row, strict=True) if has] for row in tagged],
        "minutes": (minutes + random.normal(0, NOISE, rows)).round(2),
    })  # fmt: skip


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
        **{tag: pl.col("tags").list.contains(tag).cast(pl.Float64) for tag in _TAGS},
    )  # fmt: skip
