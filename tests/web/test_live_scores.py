"""A live stream's recent scores and changes reach every place where people look."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.clients import produce
from tests.web.browser import CHROMIUM, chromium
from tests.web.processes import PATIENCE_S, Running, finished, samples


@pytest.mark.slow
def test_show_monitor_metrics_and_the_dashboard_tell_of_recent_rows(bootstrap_servers, topic):
    random = np.random.default_rng(0)
    x, slope = random.normal(size=40_000), np.repeat([0.5, -4], [25_000, 15_000])
    y = random.logistic(size=len(x)) < slope * x
    rows = [{"x": a, "y": int(b)} for a, b in zip(x.tolist(), y, strict=True)]
    produce(bootstrap_servers, topic, rows)
    place = "--topic", topic, "--bootstrap-servers", bootstrap_servers
    assert finished("learn", *place, "--target", "y", "--until-idle").returncode == 0

    shown = finished("show", *place).stdout
    assert shown.index("recent rows: log_loss") < shown.index("all rows: log_loss")
    assert "A change at offset 25" in shown
    with Running("monitor", *place, "--follow") as monitor:
        monitor.says(r"recent log_loss 0\.[23]")
    with Running("serve", *place, "--port", 0) as server:
        server.has_version("g0-40000")
        found = samples(server.http.get("/metrics").text)
        assert found["streamsgd_model_recent_score", "auc"] > 0.9
        assert found["streamsgd_model_score", "auc"] < 0.9
        assert found["streamsgd_model_recent_baseline_score", "auc"] == 0.5
        if not CHROMIUM:
            pytest.skip("there is no Chromium on PATH")
        with chromium() as browser:
            page, patience = browser.new_page(), {"timeout": PATIENCE_S * 1000}
            page.goto(server.url)
            expect(page.locator("#scores-about")).to_contain_text("recent rows", **patience)
            expect(page.locator("#scores")).to_contain_text("AUC")
            expect(page.locator("#notes")).to_contain_text("A change at offset 25,")
