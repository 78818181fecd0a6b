"""Write a small file of generated deliveries: `python sample.py FILE`."""

import sys

import numpy as np
import polars as pl

ROWS = 5000

random = np.random.default_rng(0)
distance_km = random.gamma(3, 1.6, ROWS).round(2)
rain_mm = random.exponential(1, ROWS).round(1)
vehicle = random.choice(["bike", "car", "scooter"], ROWS)
minutes = 8 + 2 * distance_km + rain_mm - 3 * (vehicle == "scooter") + random.normal(0, 2, ROWS)
deliveries = pl.DataFrame(
    {"distance_km": distance_km, "rain_mm": rain_mm, "vehicle": vehicle, "minutes": minutes}
)
deliveries.write_csv(sys.argv[1], float_precision=2)
