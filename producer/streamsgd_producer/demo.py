"""Generated people for `streamsgd demo`."""

import numpy as np
import polars as pl


def heights_and_weights(rows: int = 25_000) -> pl.DataFrame:
    """In inches and pounds."""
    random = np.random.default_rng(2011)
    height = random.normal(68, 1.9, rows)
    weight = 3.1 * height - 83.7 + random.normal(0, 10, rows)
    return pl.DataFrame({"height": height.round(2), "weight": weight.round(2)})
