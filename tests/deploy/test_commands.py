"""The very commands and variables of deploy/, run against a real broker.

Only addresses differ: the broker's, the topic, and free ports on loopback.
"""

import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.web.processes import Running, environment

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for path in DEPLOY.glob("kubernetes/*.yaml")
    for manifest in yaml.safe_load_all(path.read_text())
}
PODS = {
    name: MANIFESTS["Deployment", f"streamsgd-{name}"]["spec"]["template"]["spec"]
    for name in ("learner", "serve")
}
LOCAL = {"0.0.0.0": "127.0.0.1", "8000": "0", "9100": "0"}
TOKEN = {"Authorization": "Bearer secret"}
ONLY_OF_A_JOIN = {  # the tests of late labels in tests/web read these
    "streamsgd_labels_silent",
    "streamsgd_model_labels_silent",
    "streamsgd_model_recent_share_unmatched",
}
DELIVERY = {"distance_km": 5, "rain_mm": 1, "vehicle": "scooter"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The image's working directory, after the Dockerfile's own script."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "sample.py").write_bytes((DEPLOY / "sample.py").read_bytes())
    path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
    subprocess.run(
        ["sh", DEPLOY / "warm.sh"], cwd=folder, env=environment({"PATH": path}), check=True
    )
    return folder


@pytest.fixture
def start(home, bootstrap_servers, topic):
    here = {
        "STREAMSGD_BOOTSTRAP_SERVERS": bootstrap_servers,
        "STREAMSGD_TOPIC": topic,
        "STREAMSGD_TOKEN": "secret",
    }
    with ExitStack() as running:

        def started(arguments, variables):
            local = [LOCAL.get(argument, argument) for argument in arguments]
            variables = {name: here.get(name, value) for name, value in variables.items()}
            return running.enter_context(Running(*local, env=variables, cwd=home))

        yield started


def assert_serves_deliveries(server):
    def verdict():
        return server.http.get("/model", headers=TOKEN).json().get("verdict")

    server.until(lambda: verdict() == "converged")
    assert server.http.post("/predict", json=DELIVERY).status_code == 401
    answer = server.http.post("/predict", json=DELIVERY, headers=TOKEN).json()
    assert answer["predictions"] == pytest.approx([16], abs=0.3)


@pytest.mark.slow
def test_the_compose_stack_converges_and_serves_the_metrics_that_alerts_name(start):
    ours = {name: service for name, service in SERVICES.items() if "build" in service}
    stack = {name: start(s["command"], s["environment"]) for name, s in ours.items()}
    assert_serves_deliveries(stack["serve"])
    stack["monitor"].says("converged")
    assert stack.pop("replay").process.wait() == 0

    metrics = ""
    for name in ("learner", "serve"):
        _, _, flag, code = ours[name]["healthcheck"]["test"]
        assert f"127.0.0.1:{ours[name]['command'][-1]}/" in code
        local = re.sub(r"http://[\d.:]+", stack[name].url, code)
        subprocess.run([sys.executable, flag, local], check=True)
        metrics += stack[name].http.get("/metrics", headers=TOKEN).text
    alerted = re.findall(r"streamsgd_\w+", (DEPLOY / "prometheus/alerts.yaml").read_text())
    missing = set(alerted) - set(re.findall(r"^streamsgd_\w+", metrics, re.MULTILINE))
    assert missing == ONLY_OF_A_JOIN
    assert [running.end(signal.SIGTERM) for running in stack.values()] == [0, 0, 0]


@pytest.mark.slow
def test_the_kubernetes_pods_converge_and_pass_their_probes(start):
    config = MANIFESTS["ConfigMap", "streamsgd"]["data"]
    containers = {name: pod["containers"][0] for name, pod in PODS.items()}
    pods = {
        name: start(c["args"], config | dict.fromkeys(v["name"] for v in c.get("env", [])))
        for name, c in containers.items()
    }
    start(SERVICES["replay"]["command"], config)
    assert_serves_deliveries(pods["serve"])
    for name, container in containers.items():
        [port] = container["ports"]
        assert str(port["containerPort"]) == container["args"][-1]
        for probe in (container[key]["httpGet"] for key in container if key.endswith("Probe")):
            assert probe["port"] == port["name"]
            assert pods[name].http.get(probe["path"]).status_code == 200


@pytest.mark.parametrize("name", PODS)
def test_pods_run_as_the_images_user_and_without_service_links(name):
    user = re.search(r"^USER (\d+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]
    assert PODS[name]["securityContext"]["runAsUser"] == int(user) != 0
    assert PODS[name]["enableServiceLinks"] is False
