"""The dashboard in real Chromium."""

import json
import signal
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from streamsgd import Model
from streamsgd.store.topics import Topics
from tests.support.clients import create_topic, produce
from tests.support.joins import MINUTE, Event, ago, send_events, trips
from tests.support.learners import learn_until_idle
from tests.web.browser import CHROMIUM, chromium
from tests.web.processes import FORMULA, PATIENCE_S, SCRIPT, Running, samples, served

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on PATH")
expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a dialog, a breach of the policy or an outside request."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
        page.on("console", lambda m: "Failed to load resource" in m.text or faults.append(m.text))
        yield page
    assert not faults


def fits_the_window(page):
    return page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")


def test_names_and_messages_stay_text(hostile, page):
    policy = page.goto(hostile.server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    for name in (SCRIPT, FORMULA, r"\x1b[31mred\x07"):
        expect(page.locator("#terms")).to_contain_text(name)
    expect(page.locator("#facts")).to_contain_text(SCRIPT)
    expect(page.locator("#rejections")).to_contain_text(r"<img src=x>\xff")
    expect(page.locator("#rejections")).to_contain_text("not a number")
    assert page.locator("main script, main img").count() == 0


def test_curves_and_crosses_are_drawn_and_their_names_stay_text(page, tmp_path):
    x, z, shift, zone = np.random.default_rng(0).random((4, 1200))
    columns = {SCRIPT: 1000 * x, "z": z, "zone": np.where(zone < 0.5, SCRIPT, FORMULA)}
    columns |= {"shift": np.where(shift < 0.5, "day", "night")}
    model = Model(terms=f"curve({json.dumps(SCRIPT)}) + z*zone*shift")
    model.learn_many(columns, 9 * np.sin(6 * x) + z * (zone < 0.5) * (shift < 0.5) + zone)
    model.save(tmp_path / "model.json")
    with Running("serve", "--model", tmp_path / "model.json", "--port", 0) as server:
        page.set_viewport_size({"width": 340, "height": 800})
        page.goto(server.url)
        curve, maps = page.locator("#pictures figure").first, page.locator("#pictures .heat")
        expect(curve.locator("figcaption")).to_contain_text(SCRIPT)
        expect(curve.locator(".band")).to_be_visible()
        expect(curve).to_contain_text("800")
        expect(maps).to_have_count(2)
        expect(maps.first).to_contain_text(FORMULA)
        assert maps.locator("rect.negative").count() and fits_the_window(page)
        assert page.locator("main script").count() == 0


def test_rejections_that_are_gone_and_server_errors_are_not_misreported(hostile, page):
    state = hostile.server.http.get("/dashboard.json").json() | {"rejections": []}
    page.route("**/dashboard.json", lambda route: route.fulfill(json=state))
    page.goto(hostile.server.url)
    expect(page.locator("#rejections")).to_have_text("None of them is at hand to show.")
    page.route("**/dashboard.json", lambda route: route.fulfill(status=502))
    expect(page.locator("#problem")).to_contain_text("status 502")


def test_every_panel_is_drawn_in_light_and_dark_and_at_any_width(hostile, page):
    page.goto(hostile.server.url)
    for chart in ("cost", "drift", "rates"):
        expect(page.locator(f"#{chart} polyline")).to_have_count(1)
    expect(page.locator("#terms .whisker")).to_have_count(3)
    expect(page.locator("#scores")).to_contain_text("baseline")
    expect(page.locator("#lag")).to_contain_text("caught up")
    backgrounds = set()
    for scheme, width in (("light", 1400), ("dark", 340)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        hostile.server.until(lambda: fits_the_window(page))
        backgrounds.add(page.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_page_waits_for_a_model_and_copes_with_1000_features(bootstrap_servers, topic, page):
    values = np.random.default_rng(0).normal(size=(300, 1000)).round(2).tolist()
    rows = [{f"f{j}": x for j, x in enumerate(row)} | {"y": 9 * row[777]} for row in values]
    place = "--topic", topic, "--bootstrap-servers", bootstrap_servers
    with (
        Running("serve", *place, "--port", 0) as server,
        Running("learn", *place, "--target", "y", "--alpha", 0.0005),
    ):
        page.goto(server.url)
        expect(page.locator("#waiting")).to_contain_text(f"streamsgd learn --topic {topic}")
        produce(bootstrap_servers, topic, rows)
        expect(page.locator("#facts")).to_contain_text("g0-300")
        terms = page.locator(".term:not(.intercept)")
        expect(terms.first).to_contain_text("f777")
        assert terms.count() < 20
        page.get_by_text("Show all 1,000").click()
        expect(terms).to_have_count(1000)
        page.get_by_label("Find a feature").fill("F999")
        expect(terms).to_have_count(1)
    expect(page.locator("#link")).to_have_text("disconnected")


def test_a_join_is_shown_from_before_its_first_label(connection, topic, page):
    topics, labels = Topics(connection, topic), f"{topic}-labels"
    rows, late = trips(2000, ago(600 * MINUTE), step_ms=5000)
    send_events(topics, topic, rows)
    create_topic(connection.bootstrap_servers, labels)
    learn_until_idle(topics, labels=labels, key="id", wait="20m")
    with served(topics) as (_, url):
        page.goto(url)
        expect(page.locator("#advice")).to_contain_text("2,000 rows wait for their labels")
        expect(page.locator("#silence")).to_be_visible()
        assert "2,000 rows wait" in page.request.get(f"{url}/model").json()["detail"]

        send_events(topics, labels, [*late, Event(late[-1].time_ms, SCRIPT.encode())])
        learn_until_idle(topics, labels=labels, key="id", wait="20m")
        expect(page.locator("#labels-advice")).to_contain_text("--wait 20m cuts some off")
        expect(page.locator("#silence")).to_be_hidden()
        expect(page.locator("#rejections")).to_contain_text(f"label in {labels}")
        found = samples(page.request.get(f"{url}/metrics").text())
        assert found[("streamsgd_model_labels_silent",)] == 0
        share = found[("streamsgd_model_share_matched",)]
        expect(page.locator("#labels")).to_contain_text(f"{100 * share:.3g}%")
        assert found[("streamsgd_model_recent_share_unmatched",)] == pytest.approx(
            1 - share, abs=0.01
        )
        assert found["streamsgd_model_label_delay_seconds", "0.5"] == pytest.approx(480, rel=0.1)


def test_the_token_opens_the_page_and_bars_compare_across_units(file_server, page):
    page.goto(file_server.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#login-hint")).to_contain_text("not the server's token")
    page.get_by_label("Token").fill(file_server.token)
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_have_text("Saved model")
    # The smallest coefficient has the largest effect.
    expect(page.locator(".term").first).to_contain_text("millimetres")

    page.get_by_role("link", name="API").click()
    predict = page.locator("section", has_text="/predict").first
    predict.get_by_label("Request body").fill('{"metres": 1, "millimetres": 1, "zone": "north"}')
    predict.get_by_role("button").click()
    expect(predict.locator("pre")).to_contain_text('"predictions"')


def test_demo_opens_the_dashboard_and_keeps_it_until_ctrl_c(bootstrap_servers, page, tmp_path):
    opened, opener = tmp_path / "opened", tmp_path / "opener.py"
    opener.write_text(f"import sys; open({str(opened)!r}, 'w').write(sys.argv[1])")
    options = "--dashboard", "--json", "--bootstrap-servers", bootstrap_servers
    with Running("demo", *options, env={"BROWSER": f"{sys.executable} {opener} %s"}) as demo:
        demo.until(lambda: opened.exists() and opened.read_text() == demo.url)
        demo.says("until Ctrl-C")
        report = json.loads(demo.output)
        page.goto(demo.url)
        expect(page.locator("#verdict")).to_have_text("Converged")
        expect(page.locator("#advice")).to_have_text(report["advice"])
        expect(page.locator("#drift .dot")).to_have_count(report["epochs"])
        expect(page.locator("#drift .dot.within")).to_have_count(1)
        assert demo.end(signal.SIGINT) == 0
