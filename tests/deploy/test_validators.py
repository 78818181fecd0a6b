"""Each file in deploy/, before its own validator."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"
SEARCHED = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def run(program, *arguments, env=None):
    found = shutil.which(program, path=SEARCHED) or pytest.skip(f"{program} is not installed")
    return subprocess.run(
        [found, *arguments],
        cwd=DEPLOY,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )


def passes(*command, env=None):
    result = run(*command, env=env)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_dockerfile_passes_hadolint():
    passes("hadolint", "Dockerfile")


def test_the_compose_file_is_valid_and_demands_a_token():
    has_plugin = shutil.which("docker") and run("docker", "compose", "version").returncode == 0
    check = [*(["docker", "compose"] if has_plugin else ["docker-compose"]), "config", "--quiet"]
    passes(*check, env={"STREAMSGD_TOKEN": "secret"})
    assert "STREAMSGD_TOKEN" in run(*check, env={"STREAMSGD_TOKEN": ""}).stderr


def test_the_manifests_fit_the_schemas_of_kubernetes():
    passes("kubernetes-validate", "--strict", *DEPLOY.glob("kubernetes/*.yaml"))


def test_each_alert_fires_when_it_should_and_not_otherwise():
    passes("promtool", "check", "rules", "prometheus/alerts.yaml")
    passes("promtool", "test", "rules", "prometheus/alerts.test.yaml")
