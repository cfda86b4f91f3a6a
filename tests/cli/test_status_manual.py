"""The manual lists every diagnosis, state and alert."""

import re
from pathlib import Path

from spectre.target import causes
from spectre.target.state_log import ADVICE

ROOT = Path(__file__).parents[2]


def test_the_manual_has_every_value():
    excuses = re.findall(r'return "(\w+)"', (ROOT / "spectre/plugin/target/eligibility.py").read_text())
    alerts = re.findall(r"alert: (\w+)", (ROOT / "configs/prometheus-alerts.yaml").read_text())
    assert "opted_out" in excuses and "SpectreNoDrafter" in alerts
    values = [*causes.COMMON, *ADVICE, *(causes.UNDRAFTED + excuse for excuse in excuses), *alerts]
    manual = (ROOT / "docs/deployment.md").read_text()
    assert not [value for value in values if f"`{value}`" not in manual]
