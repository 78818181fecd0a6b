"""Generated people and deliveries for `streamsgd demo`."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count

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
TAGS = {"fragile": 0.0, "bulky": 5.0, "priority": -3.0}


def heights_and_weights(rows: int = 25_000) -> pl.DataFrame:
    """In inches and pounds."""
    random = np.random.default_rng(2011)
    height = random.normal(68, 1.9, rows)
    weight = 3.1 * height - 83.7 + random.normal(0, 10, rows)
    return pl.DataFrame({"height": height.round(2), "weight": weight.round(2)})


def deliveries(
    rows: int, seed: int = 0, month: int = 0, city_seed: int | None = None
) -> pl.DataFrame:
    """In order of time. Those with one `city_seed` have the same zones and couriers."""
    random, start = np.random.default_rng(seed), _START + timedelta(days=month * _DAYS)
    city = random if city_seed is None else np.random.default_rng([city_seed, 1])
    seconds = np.sort(random.integers(_DAYS * 86_400, size=rows))
    hour, rain = seconds % 86_400 / 3600, (random.random(_DAYS * 24) < 0.3)[seconds // 3600]
    courier, zone, note, items = random.integers(
        [_COURIERS, _ZONES, len(_NOTES), 7], size=(rows, 4)
    ).T
    km, tagged = random.lognormal(1, 0.7, rows).round(2), random.random((rows, len(TAGS))) < 0.2
    minutes = (
        12 + 9 * np.sqrt(km) + 8 * (km > 8) + items / 2
        + 8 * np.exp(-((hour - 12.5) ** 2) / 2) + 12 * np.exp(-((hour - 18.5) ** 2) / 3)
        + city.normal(0, 3, _ZONES)[zone] + rain * city.uniform(0, 14, _ZONES)[zone]
        + city.normal(0, 2, _COURIERS)[courier]
        + 4 * (note == len(_NOTES) - 1) + tagged @ list(TAGS.values())
    )  # fmt: skip
    weather = pl.DataFrame({"rain": rain, "temp_c": random.normal(14, 5, rows).round(1)})
    return pl.DataFrame({
        "order_id": [f"o-{month * rows + row}" for row in range(rows)],
        "placed_at": [(start + timedelta(seconds=s)).isoformat() for s in seconds.tolist()],
        "courier_id": [f"c{each}" for each in courier],
        "zone": [f"z{each}" for each in zone],
        "distance_km": km,
        "weather": weather.to_struct(),
        "items": items + 1,
        "note": [_NOTES[each].format(random.integers(99_999)) for each in note],
        "tags": [[tag for tag, has in zip(TAGS, row, strict=True) if has] for row in tagged],
        "minutes": (minutes + random.normal(0, NOISE, rows)).round(2),
    })  # fmt: skip


def endless_deliveries(rows_a_month: int = 20_000) -> Iterator[pl.DataFrame]:
    """Month after month, in one city."""
    return (deliveries(rows_a_month, month, month, city_seed=1) for month in count())
