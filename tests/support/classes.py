"""Rows with more than two classes."""

import numpy as np
import polars as pl


def of_classes(rows, classes, strength=2.0, rarity=0.0, shops=0, seed=0) -> pl.DataFrame:
    """Correlated numbers in unlike units, perhaps a category, and a multinomial target `y`."""
    truth, random = np.random.default_rng(classes), np.random.default_rng(seed)
    x = random.normal(size=(rows, 4))
    scores = x @ truth.normal(size=(4, classes)) * strength / 2 - np.linspace(0, rarity, classes)
    columns = {f"x{j}": (x[:, j] + 2 * x[:, 0] * (j > 0) + j) * 10.0**j for j in range(4)}
    if shops:
        shop = (random.random(rows) ** 2 * shops).astype(int)
        scores += truth.normal(size=(shops, classes))[shop]
        columns["shop"] = [f"shop {number}" for number in shop]
    drawn = (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
    return pl.DataFrame(columns | {"y": [f"c{k}" for k in drawn]})
