"""The deployment files agree with the product. deploy/lint.sh checks their syntax."""

import configparser
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from selfright.arguments.parser import parse_command_line
from selfright.server.options import FLAGS

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def test_the_pod_starts_with_its_flags_and_has_time_to_drain(tiny):
    deployment, service, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    _, options = parse_command_line(container["args"], "serve", "", FLAGS)
    assert options["port"] == container["ports"][0]["containerPort"]
    assert service["spec"]["ports"][0]["targetPort"] == container["ports"][0]["name"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause + options["shutdown_timeout"] + 5
    probes = ("startupProbe", "livenessProbe", "readinessProbe")
    paths = [container[probe]["httpGet"]["path"] for probe in probes]
    assert paths == ["/health", "/health", "/ready"]
    assert {tiny.http.get(path).status_code for path in paths} == {200}


def test_the_unit_starts_with_its_flags_and_has_time_to_drain(tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "selfright.service")
    _, command, *flags, config = unit["Service"]["ExecStart"].split()
    (tmp_path / Path(config).name).write_text("model: some/model")
    _, options = parse_command_line([*flags, str(tmp_path / Path(config).name)], command, "", FLAGS)
    assert unit["Service"].getint("TimeoutStopSec") >= options["shutdown_timeout"] + 5


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.cuda"])
def test_an_image_copies_what_exists_and_its_health_check_tells_up_from_down(tiny, name):
    text = (DEPLOY / name).read_text()
    allowed = (ROOT / ".dockerignore").read_text().split()
    for line in re.findall(r"^COPY ([^-].*) \S+$", text, re.MULTILINE):
        assert all((ROOT / file).exists() and f"!{file}" in allowed for file in line.split())
    _, *check = json.loads(re.search(r"HEALTHCHECK .*\n +CMD (.*)", text)[1])

    def status(port):
        words = [word.replace(":8000", f":{port}") for word in check]
        return subprocess.run([sys.executable, *words], capture_output=True, timeout=60).returncode

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert (status(tiny.port), status(unused.getsockname()[1])) == (0, 1)


def test_every_series_on_the_dashboard_is_served(tiny):
    dashboard = (DEPLOY / "grafana.json").read_text()
    charted = set(re.findall(r"(?:vllm|selfright):\w+", dashboard))
    served = set(re.findall(r"^([\w:]+)\{.*model_name=", tiny.http.get("/metrics").text, re.M))
    assert len(charted) >= len(json.loads(dashboard)["panels"]) and charted <= served
