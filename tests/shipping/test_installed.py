"""A wheel built from the Dockerfile's files, used outside the checkout for offline batch work."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rigs.servers import free_port

pytestmark = pytest.mark.server
ROOT = Path(__file__).parents[2]
PROGRAM = """
import json, sys, time
import sglang, spectre

if __name__ == "__main__":
    target_model, draft_model, port, prompts = json.loads(sys.argv[1])
    drafter = sglang.Engine(server_args=spectre.server_args("draft", model_path=draft_model, zmq_port=port))
    target = sglang.Engine(
        server_args=spectre.server_args("target", model_path=target_model, zmq_port=port, mode="hybrid")
    )
    replies = target.generate(input_ids=prompts, sampling_params={"temperature": 0, "max_new_tokens": 64})
    totals = target.get_server_info()["internal_states"][0]["spectre"]["totals"]
    with open("result.json", "w") as file:
        json.dump([spectre.__file__, [r["output_ids"] for r in replies], totals["accepted_tokens"]], file)
    target.shutdown()
    drafter.shutdown()
"""


def test_engines_take_both_roles_from_an_installed_wheel(models, replies, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    copies = [
        line.split()[1:-1] for line in (ROOT / "Dockerfile").read_text().splitlines() if line[:4] == "COPY"
    ]
    for name in (name for names in copies for name in names):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    subprocess.run([sys.executable, "-m", "spectre", "dashboard", tmp_path / "out"], check=True, cwd=site)
    for name in ("grafana-dashboard.json", "prometheus-alerts.yaml"):
        assert (tmp_path / "out" / name).read_bytes() == (ROOT / "configs" / name).read_bytes()
    (site / "batch.py").write_text(PROGRAM)
    inputs = [str(models.target), str(models.draft), free_port(), [prompt for prompt, _ in replies[:8]]]
    done = subprocess.run(
        [sys.executable, "batch.py", json.dumps(inputs)],
        cwd=site,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (site / "result.json").exists(), done.stderr[-4000:]
    imported, outputs, accepted = json.loads((site / "result.json").read_text())
    assert Path(imported).is_relative_to(site)
    assert all(got[: len(tokens)] == tokens for got, (_, tokens) in zip(outputs, replies, strict=False))
    assert accepted > 0
