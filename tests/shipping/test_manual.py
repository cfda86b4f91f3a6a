"""The manual's links resolve, and it lists every diagnosis, state, alert and option."""

import re
from pathlib import Path

import pytest

from spectre.cli import main
from spectre.target import causes
from spectre.target.state_log import ADVICE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        linked = page.parent / name if name else page
        if not linked.exists() or (anchor and anchor not in anchors(linked)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](a.md#d) [3](e.md) [4](a.md)\n```\n# d\n```\n")
    assert list(broken_links(page)) == ["a.md#d", "e.md"]


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in prose(PAGES[0])] == []


def test_troubleshooting_has_every_diagnosis_and_state():
    excuses = re.findall(r'Plain\("(\w+)"', (ROOT / "spectre/host/features.py").read_text())
    excuses += re.findall(r'return "(\w+)"', (ROOT / "spectre/plugin/target/eligibility.py").read_text())
    assert {"opted_out", "short"} <= set(excuses)
    values = [*causes.COMMON, *ADVICE, *(causes.UNDRAFTED + excuse for excuse in excuses)]
    manual = (ROOT / "docs/troubleshooting.md").read_text()
    assert [value for value in values if f"`{value}`" not in manual] == []


def test_monitoring_has_every_alert():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "configs/prometheus-alerts.yaml").read_text())
    assert "SpectreNoDrafter" in alerts
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [alert for alert in alerts if f"`{alert}`" not in manual] == []


def test_every_option_in_a_shown_command_exists(capsys):
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    # `serve` passes what it does not know to SGLang.
    shown = re.findall(r"(?:^|`)spectre (bench|control|dashboard|keygen|plan|status) ([^`#\n]*)", text, re.M)
    assert len(shown) > 10
    for command, words in shown:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        known = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert set(re.findall(r"--[\w-]+", words)) <= known, f"spectre {command} {words}"
