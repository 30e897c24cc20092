"""The shipped alert rules and Grafana's queries, without a deployment."""

import re
import subprocess

import yaml

from tests.support.deployments.metrics import Scrape
from tests.support.deployments.prometheus import ALERTS, DASHBOARD, PANEL_QUERIES, RULES, program
from tests.support.golden import ROOT

SELECTOR = re.compile(r"\b((?:vllm:|kimi:|http_requests)\w+)(?:{(.*?)})?")

# These are a sound deployment's series, with a sample each minute, in promtool's notation. Some requests do fail.
SOUND = {
    'up{job="kimi-launch"}': "1x30",
    "kimi:healthy{}": "1x30",
    'kimi:instance_state{state="starting"}': "0x30",
    'kimi:instance_state{state="failed"}': "0x30",
    'http_requests_total{status="2xx",code="200"}': "0+100x30",
    'http_requests_total{status="4xx",code="400"}': "0+100x30",
    'http_requests_total{status="4xx",code="429"}': "5x30",
    'http_requests_total{status="5xx",code="503"}': "0+1x30",
    'vllm:request_success_total{finished_reason="stop"}': "0+100x30",
    'vllm:request_success_total{finished_reason="error"}': "0+1x30",
    'vllm:request_queue_time_seconds_bucket{le="20.0"}': "0+95x30",
    'vllm:request_queue_time_seconds_bucket{le="40.0"}': "0+100x30",
    'vllm:request_queue_time_seconds_bucket{le="+Inf"}': "0+100x30",
    "kimi:instance_restarts_total{}": "0x9 1x9 2x10",
    "kimi:kernel_fallbacks{}": "0x30",
    "kimi:non_finite_failures_total{}": "1x30",
    "kimi:failed_handovers_total{}": "0x27 1x2",
    "kimi:unlogged_requests_total{}": "1x30",
}
FAULTS = {
    "KimiUnreachable": {'up{job="kimi-launch"}': "0x30"},
    "KimiUnhealthy": {"kimi:healthy{}": "0x30"},
    "KimiInstanceFailed": {'kimi:instance_state{state="failed"}': "1x30"},
    "KimiServerErrors": {'http_requests_total{status="5xx",code="503"}': "0+20x30"},
    "KimiSequencesFail": {'vllm:request_success_total{finished_reason="error"}': "0+10x30"},
    "KimiInstanceRestarts": {"kimi:instance_restarts_total{}": "0x9 1x9 3x10"},
    "KimiQueueFull": {'http_requests_total{status="4xx",code="429"}': "0+1x30"},
    "KimiLongQueue": {'vllm:request_queue_time_seconds_bucket{le="20.0"}': "0+80x30"},
    "KimiKernelFallback": {"kimi:kernel_fallbacks{}": "1x30"},
    "KimiNonFiniteLogits": {"kimi:non_finite_failures_total{}": "0x24 1x5"},
    "KimiHandoversFail": {"kimi:failed_handovers_total{}": "0+1x30"},
    "KimiRequestLogDrops": {"kimi:unlogged_requests_total{}": "0x24 1x5"},
}


def test_each_alert_fires_for_its_own_fault_and_deployment_alone(tmp_path):
    deployments = {name: SOUND | fault for name, fault in FAULTS.items()} | {
        "sound": SOUND,
        "loading": SOUND | {"kimi:healthy{}": "0x30", 'kimi:instance_state{state="starting"}': "1x30"},
        "another server": FAULTS["KimiServerErrors"] | FAULTS["KimiQueueFull"] | FAULTS["KimiSequencesFail"],
    }
    series = [
        {"series": name.replace("{", f'{{instance="{instance}",'), "values": values}
        for instance, own in deployments.items()
        for name, values in own.items()
    ]
    firing = [{"labels": f'{{alertname="{each["alert"]}",instance="{each["alert"]}"}}', "value": 1} for each in RULES]
    query = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": "30m", "exp_samples": firing}
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    run = subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_rules_select_series_that_the_server_has(api):
    api.backend.play(b"a", "no good")
    api.complete()
    api.get("/overview").raise_for_status()
    metrics = Scrape(api.get("/metrics"))
    for name, matchers in SELECTOR.findall(" ".join(rule["expr"] for rule in RULES)):
        labels = dict(re.findall(r'(\w+)="(.*?)"', matchers.replace("429", "500")))
        assert metrics.values(name, **labels), (name, labels)


def test_the_manual_lists_every_alert():
    listed = re.findall(r"(?m)^\| `(Kimi\w+)` \| (\w+) ", (ROOT / "docs/monitoring.md").read_text())
    assert listed == [(rule["alert"], rule["labels"]["severity"]) for rule in RULES]


def test_each_of_grafanas_selectors_is_held_to_one_deployment():
    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == "deployment")
    assert (variable["multi"], variable["includeAll"]) == (False, False)
    assert {matchers for _, matchers in SELECTOR.findall(" ".join(PANEL_QUERIES))} == {'instance="$deployment"'}
