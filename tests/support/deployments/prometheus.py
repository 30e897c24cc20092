"""A real Prometheus, with the configurations of the manual and the shipped alert rules."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import yaml

from tests.support.deployments.ports import free_ports
from tests.support.deployments.server import wait_until
from tests.support.golden import ROOT
from tests.support.needs import skip_or_fail

ASSETS = ROOT / "orchestrator/monitoring/assets"
ALERTS = ASSETS / "alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ASSETS / "grafana.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def program(name):
    return shutil.which(name) or skip_or_fail(f"{name} is not on PATH")


def documented_config(replacements):
    """The manual's two configurations as one. Each of its addresses must be replaced by one of the test's own."""
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/monitoring.md").read_text())
    config = {}
    for block in (each for each in blocks if "scrape_configs" in each):
        assert set(re.findall(r"[\w.]+:\d\d+", block)) <= replacements.keys()
        for old, new in (replacements | {"ALERTS_FILE": ALERTS}).items():
            block = block.replace(old, str(new))
        for key, entries in yaml.safe_load(block).items():
            config.setdefault(key, []).extend(entries)
    return config


class Prometheus(httpx.Client):
    def ask(self, route, **parameters):
        response = self.get(f"/api/v1/{route}", params=parameters)
        assert response.is_success, response.text
        return response.json()["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.ask("query", query=query)["result"]]


@contextmanager
def prometheus(config, folder):
    address, log = f"127.0.0.1:{free_ports(1)}", folder / "prometheus.log"
    quickly = {"global": {"scrape_interval": "2s", "evaluation_interval": "1s"}}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(quickly | config))
    options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with (
        log.open("w") as output,
        subprocess.Popen([program("prometheus"), *options], cwd=folder, stdout=output, stderr=output) as process,
        Prometheus(base_url=f"http://{address}", trust_env=False, timeout=30) as client,
    ):

        def is_ready():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.ConnectError):
                return client.get("/-/ready").is_success

        try:
            wait_until(is_ready)
            yield client
        finally:
            process.kill()
