"""Quix Streams' windowed join into River: python quix.py SERVERS ROWS LABELS KIND WAIT_MS SECONDS

It prints its rows a second. It pins older libraries than ours, so it is a script for any Python.
"""

import gc
import sys
import tempfile
import time
import uuid

from quixstreams import Application
from river import linear_model, optim, preprocessing


def main(servers: str, rows: str, labels: str, kind: str, wait_ms: str, seconds: str) -> None:
    """Its left join emits a row at once, and again with its click. Only the first is counted."""
    scaler = preprocessing.StandardScaler()
    model = getattr(linear_model, f"{kind}Regression")(optim.SGD(0.001))
    predict = model.predict_one if kind == "Linear" else model.predict_proba_one
    count, began, ended = 0, 0.0, 0.0

    def learn(x: dict) -> None:
        nonlocal count, began, ended
        ended = time.perf_counter()
        began, count = began or ended, count + (kind == "Linear" or "y" not in x)
        del x["id"]
        y = x.pop("y", 0)
        scaler.learn_one(x)
        x = scaler.transform_one(x)
        predict(x)
        model.learn_one(x, y)
        if ended - began > float(seconds):
            app.stop()

    with tempfile.TemporaryDirectory() as folder:
        app = Application(
            servers,
            consumer_group=uuid.uuid4().hex,
            auto_offset_reset="earliest",
            state_dir=folder,
            use_changelog_topics=False,
            loglevel="ERROR",
        )
        left, right = (app.dataframe(app.topic(name)) for name in (rows, labels))
        left.join_interval(
            right,
            how="inner" if kind == "Linear" else "left",
            on_merge=lambda row, label: row | ({"y": 1} | label if label else {}),
            forward_ms=int(wait_ms),
            grace_ms=int(wait_ms),
        ).update(learn)
        gc.disable()
        app.run(timeout=10)
    print(count / (ended - began))


if __name__ == "__main__":
    main(*sys.argv[1:])
