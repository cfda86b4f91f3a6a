"""The dashboard and the alert rules, as `spectre dashboard` writes them."""

import json
import shutil
import subprocess

import pytest

from spectre.cli import main


def test_files_are_written_again_but_an_edited_one_is_kept(tmp_path, capsys):
    folder = tmp_path / "new" / "folder"
    assert main(["dashboard", str(folder)]) == main(["dashboard", str(folder)]) == 0
    assert json.loads((folder / "grafana-dashboard.json").read_text())["title"] == "SPECTRE"
    (edited := folder / "prometheus-alerts.yaml").write_text("mine")
    assert main(["dashboard", str(folder)]) == main(["dashboard", str(edited)]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "exists and differs" in first and "cannot write" in second
    assert edited.read_text() == "mine"


def test_panels_have_their_own_ids_and_places(tmp_path):
    main(["dashboard", str(tmp_path)])
    panels = json.loads((tmp_path / "grafana-dashboard.json").read_text())["panels"]
    boxes = [[panel["gridPos"][key] for key in "xywh"] for panel in panels]
    cells = [(x + dx, y + dy) for x, y, w, h in boxes for dx in range(w) for dy in range(h)]
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) < 24
    assert len({panel["id"] for panel in panels}) == len(panels)


def diagnosed(reason, gain, undrafted=0, drafters=1):
    return {
        "gain{}": gain,
        f'diagnosis{{reason="{reason}"}}': 1,
        'held_back_share{reason="undrafted: opted_out"}': undrafted,
        "usable_drafters{}": drafters,
    }


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs the promtool program")
@pytest.mark.parametrize(
    ("gauges", "alerts"),
    [
        (diagnosed("helping", 1.8), []),
        (diagnosed("not measured", "NaN"), []),
        (diagnosed("low acceptance", 0.7), ["NotHelping", "SlowerThanPlain"]),
        (diagnosed("helping", 1.3, undrafted=0.4), ["UndraftedTraffic"]),
        (diagnosed("no drafter", 1, drafters=0), ["NoDrafter", "NotHelping"]),
        (diagnosed("helping", 1.13, drafters=0) | {"lookup_only{}": 1}, []),
        (diagnosed("little to copy", 1, drafters=0) | {"lookup_only{}": 1}, []),
        (diagnosed("no drafter", 1, drafters=0) | {"lookup_only{}": 0}, ["NoDrafter", "NotHelping"]),
        (diagnosed("speculation off", 1, drafters=0), ["NotHelping"]),
    ],
)
def test_which_alerts_fire_after_twenty_minutes(tmp_path, gauges, alerts):
    main(["dashboard", str(tmp_path)])
    series = [{"series": f"sglang:spectre_{n}", "values": f"{value} " * 21} for n, value in gauges.items()]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="Spectre{name}"}}', "value": 1} for name in alerts],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "case.yml").write_text(
        json.dumps({"rule_files": ["prometheus-alerts.yaml"], "tests": [case]})
    )
    done = subprocess.run(
        ["promtool", "test", "rules", "case.yml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
