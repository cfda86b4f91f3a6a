"""SGLang's own speculation figures, ours, and every shipped query against a real Prometheus."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from rigs.servers import eventually, free_port
from rigs.traffic import Traffic, prompt_of
from spectre.cli import main

pytestmark = pytest.mark.server
ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "configs/prometheus-alerts.yaml"


def samples(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_padding_is_not_counted_as_a_proposed_draft(shared, target, drafter):
    target.retune(mode="parallel", width=4)
    before = target.status()["totals"]
    meta = target.generate(prompt_of(1), 300)["meta_info"]
    after = target.status()["totals"]
    assert 0 < meta["spec_num_proposed_drafts"] < 3 * meta["spec_verify_ct"]
    assert meta["spec_num_proposed_drafts"] == after["drafted_tokens"] - before["drafted_tokens"]
    assert meta["spec_num_correct_drafts"] == after["accepted_tokens"] - before["accepted_tokens"]
    assert meta["spec_accept_rate"] == meta["spec_num_correct_drafts"] / meta["spec_num_proposed_drafts"]
    eventually(lambda: samples(target)["sglang:spectre_accepted_tokens_total"] == after["accepted_tokens"])


def test_sglangs_gauges_give_accepted_over_proposed(target, drafter, replies):
    target.retune(mode="serial", width=2)
    with Traffic(target, replies, 8) as traffic:
        traffic.advance(16)
        gauges = samples(target)
    # One draft a round, on a server whose widest verify is eight.
    assert 0.5 < gauges["sglang:spec_accept_rate"] < 0.95
    assert 1.3 < gauges["sglang:spec_accept_length"] <= 1 + gauges["sglang:spec_accept_rate"] + 1e-6


def test_undrafted_traffic_has_a_gain_and_a_diagnosis_in_status_and_metrics(target, drafter, capsys):
    def exported(name):
        families = text_string_to_metric_families(target.get("/metrics").text)
        found = (s for family in families for s in family.samples if s.name == f"sglang:spectre_{name}")
        return {sample.labels.get("reason"): sample.value for sample in found if sample.value > 0}

    eventually(lambda: exported("diagnosis") == {"not measured": 1} and not exported("gain"))
    target.tokens(prompt_of(1), 40, ignore_eos=True, custom_params={"spectre": False})
    eventually(lambda: exported("diagnosis") == exported("held_back_share") == {"undrafted: opted_out": 1})
    eventually(lambda: exported("gain") == {None: target.status()["last_minute"]["gain"]})
    assert exported("accepted_length") == {None: 1} and not exported("drafted_token_share")
    assert main(["status", target.url, drafter.url]) == 0
    assert re.search(
        r"auto +[\d.]+× +1\.00 +0% +1 of 2 up, 1 down +undrafted: opted_out", capsys.readouterr().out
    )


def test_every_metric_is_documented(target, drafter):
    target.tokens(prompt_of(1), 2)
    eventually(lambda: "sglang:spectre_undrafted_requests_total" in samples(target))
    names = {name for server in (target, drafter) for name in samples(server) if "spectre" in name}
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert not [name for name in names if f"`{name.removeprefix('sglang:spectre_')}`" not in manual]


def test_status_describes_a_drafter(drafter, capsys):
    assert main(["status", drafter.url.removeprefix("http://")]) == 0
    assert re.search(r"target \d+: up", capsys.readouterr().out)


@pytest.fixture
def prometheus(target, drafter, tmp_path):
    """Scrapes each server twice: as it is, and with the colon rewritten as SGLang's router does."""
    if not shutil.which("prometheus"):
        pytest.skip("needs the prometheus program")
    rewrite = {"source_labels": ["__name__"], "regex": "sglang:(.*)", "replacement": "sglang_$1"}
    jobs = [
        {
            "job_name": f"{spelling}-{index}",
            "static_configs": [{"targets": [server.url[7:]], "labels": {"instance": f"{spelling}-{index}"}}],
            "metric_relabel_configs": rules,
        }
        for spelling, rules in (("colon", []), ("underscore", [rewrite | {"target_label": "__name__"}]))
        for index, server in enumerate((target, drafter))
    ]
    config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(ALERTS)], "scrape_configs": jobs}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    process = subprocess.Popen(
        [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ],
        cwd=tmp_path,
    )

    def query(expression):
        try:
            reply = requests.get(f"http://{address}/api/v1/query", {"query": expression}, timeout=30)
        except requests.ConnectionError:
            return set()
        assert reply.status_code in (200, 503), (expression, reply.text)
        series = reply.json()["data"]["result"] if reply.ok else []
        return {one["metric"].get("instance", "summed") for one in series if one["value"][1] != "NaN"}

    yield query
    process.kill()
    process.wait()


def test_every_dashboard_and_alert_query_finds_data(shared, target, drafter, replies, prometheus):
    panels = json.loads((ROOT / "configs/grafana-dashboard.json").read_text())["panels"]
    rules = {rule["alert"]: rule["expr"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
    target.retune(mode="hybrid", width=4)

    def finds_data(expression):
        return drafter.tokens([40], 1) and target.tokens([40], 1) and prometheus(expression)

    with Traffic(target, replies, 2):
        for spelling in ("colon", "underscore"):
            for expression in (query["expr"] for panel in panels for query in panel["targets"]):
                filled = expression.replace("$job", f"{spelling}.*").replace("$__rate_interval", "1m")
                eventually(lambda: finds_data(filled), 60)  # noqa: B023
        for expression in rules.values():
            measured = re.sub(r"(==|<|>) [\d.]+\s*$", "", expression)
            assert {name.split("-")[0] for name in prometheus(measured)} == {"colon", "underscore"}
    eventually(lambda: not prometheus(rules["SpectreNoDrafter"]))
    shared.proxy.cut()
    eventually(lambda: prometheus(rules["SpectreNoDrafter"]) == {"colon-0", "underscore-0"})
    shared.proxy.heal()
