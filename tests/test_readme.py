import csv
import json
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from streamsgd.services.broker import free_port
from tests.support.clients import produce

PROJECT = Path(__file__).parents[1]
README = (PROJECT / "README.md").read_text()
SALES = [
    {"size": size, "zone": zone, "price": 4 * size + 10 * (zone == "north") + size % 3 / 100}
    for size in range(40, 120)
    for zone in ("north", "south")
]


def block(containing):
    [text] = [text for text in re.findall(r"```\w+\n(.*?)```", README, re.S) if containing in text]
    return text


def shell(script, folder, **environment):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    script = f"set -e; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n{script}"
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=os.environ | environment | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.kafka
@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows(tmp_path):
    demo = block("streamsgd demo").rpartition("&& ")[2]  # installing is tested on its own
    done = shell(demo, tmp_path)
    printed = (done.stderr + done.stdout).splitlines()
    shown = block("converged after").splitlines()
    assert [line for line in printed if line.startswith("epoch")] == shown[3:10]
    assert done.stdout.splitlines() == shown[10:]


@pytest.mark.slow
def test_three_commands_lead_from_a_topic_to_a_prediction(bootstrap_servers, topic, tmp_path):
    produce(bootstrap_servers, topic, SALES)
    port = str(free_port())
    script = block("streamsgd serve").replace("sales", topic).replace("8000", port)
    done = shell(
        script, tmp_path, STREAMSGD_BOOTSTRAP_SERVERS=bootstrap_servers, STREAMSGD_PORT=port
    )
    assert json.loads(done.stdout)["predictions"] == pytest.approx([330], abs=0.1)


@pytest.mark.slow
def test_two_commands_lead_from_a_file_to_predictions(tmp_path):
    with (tmp_path / "sales.csv").open("w", newline="") as file:
        csv.writer(file).writerows([SALES[0], *(row.values() for row in SALES)])
    lines = shell(block("streamsgd fit"), tmp_path).stdout.splitlines()
    scored = csv.DictReader(lines[-len(SALES) - 1 :])
    prices = [row["price"] for row in SALES]
    assert [float(row["prediction"]) for row in scored] == pytest.approx(prices, abs=0.1)


def test_ci_runs_the_readmes_test_command():
    command = block("pytest").rpartition("&& ")[2]
    assert (PROJECT / ".ci/run").read_text().endswith(command)


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{p.name}" for p in sorted(PROJECT.glob("docs/*.md")))]
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", (PROJECT / page).read_text())
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (PROJECT / page).parent.joinpath(link).exists()] == []
