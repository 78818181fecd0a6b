"""A real server, behind a real learner on a real broker."""

import signal

import pytest

from streamsgd.services.broker import LocalBroker
from tests.support.clients import produce
from tests.web.processes import ESCAPES, FORMULA, SCRIPT, Running, finished, line, samples


def slope_and_version(server):
    answer = server.http.post("/predict", json=[{"x": 0}, {"x": 1}]).json()
    at_zero, at_one = answer["predictions"]
    return at_one - at_zero, answer["model_version"]


def test_k12_answers_follow_a_flipped_slope_each_with_its_version(bootstrap_servers, topic):
    place = "--topic", topic, "--bootstrap-servers", bootstrap_servers
    with (
        Running("serve", *place, "--port", 0) as server,
        Running("learn", *place, "--target", "y"),
    ):
        assert server.http.get("/healthz").status_code == 200
        assert server.http.get("/readyz").status_code == 503
        assert server.http.get("/model").status_code == 503
        assert server.http.post("/predict", json={"x": 1}).status_code == 503

        produce(bootstrap_servers, topic, line(2, 5000))
        server.has_version("g0-5000")
        assert server.http.get("/readyz").status_code == 200
        seen = [slope_and_version(server)]
        produce(bootstrap_servers, topic, line(-2, 20_000, seed=1))
        server.until(lambda: seen.append(slope_and_version(server)) or seen[-1][1] == "g0-25000")

        assert (seen[0][0], seen[-1][0]) == pytest.approx((2, -2), abs=0.05)
        offsets = [int(version.removeprefix("g0-")) for _, version in seen]
        assert offsets == sorted(offsets)
        assert len(set(seen)) == len(set(offsets)), "one version gave two answers"

        assert finished("rollback", *place, "--to", "g0-0", "--relearn").returncode == 0
        server.has_version("g1-25000")
        assert finished("rollback", *place, "--to", "g0-0", "--skip").returncode == 0
        server.until(lambda: server.http.post("/predict", json={"x": 1}).status_code == 503)
        assert server.end(signal.SIGTERM) == 0


@pytest.mark.parametrize("instead", [{}, {"=1+2": 1}], ids=["absent", "misspelt"])
def test_d9_a_missing_feature_is_refused_by_name_unless_imputed(hostile, instead):
    row = {SCRIPT: 1, ESCAPES: 1} | instead
    refused = hostile.server.http.post("/predict", json=row)
    assert (refused.status_code, refused.json()["field"]) == (422, FORMULA)
    assert all(name in refused.json()["detail"] for name in (FORMULA, *instead))
    imputed = hostile.server.http.post("/predict?impute=true", json=row).json()
    assert imputed["predictions"] == pytest.approx([2], abs=0.2)


@pytest.mark.kafka
@pytest.mark.slow
def test_answers_go_on_through_an_outage_and_follow_again_after_it(topic):
    with LocalBroker(heap_mb=320) as broker:
        place = "--topic", topic, "--bootstrap-servers", broker.bootstrap_servers

        def learn(rows):
            produce(broker.bootstrap_servers, topic, rows)
            assert finished("learn", *place, "--target", "y", "--until-idle").returncode == 0

        def ask():
            return server.http.post("/predict", json={"x": 1}).raise_for_status().json()

        with Running("serve", *place, "--port", 0) as server:
            learn(line(2, 2000))
            server.has_version("g0-2000")
            before = ask()

            broker.kill()
            server.until(lambda: not ask()["kafka_reachable"])
            server.says("Trying again")
            assert ask()["predictions"] == before["predictions"]
            assert ask()["model_age_s"] > before["model_age_s"]
            assert server.http.get("/readyz").status_code == 200
            assert samples(server.http.get("/metrics").text)[("streamsgd_kafka_reachable",)] == 0

            broker.start()
            learn(line(2, 1000, seed=1))
            server.has_version("g0-3000")
            server.until(lambda: ask()["kafka_reachable"])
