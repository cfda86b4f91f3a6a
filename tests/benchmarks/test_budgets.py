import json

from benchmarks import budgets
from rigs.tiny_models import build_tiny_model


def test_a_model_that_drafts_for_itself_loses_only_what_is_cut(tmp_path):
    model = build_tiny_model(tmp_path / "model", seed=1)
    article = " ".join(f"The harvest of day {day}." for day in range(110))
    rows = {"spec-bench": {"turns": [article]}, "longbench": {"context": article, "dataset": "gov_report"}}
    for name, row in rows.items():
        (tmp_path / name).write_text(json.dumps(row) + "\n")
    flags = [f"--{name}={tmp_path / name}" for name in (*rows, "cache", "output")]
    flags += f"--target={model} --draft={model} --shortest=300 --longest=500 --tokens=20".split()
    flags += ["--documents=2", "--needles=1", "--passages=32", "--budgets", "32", "2048"]
    budgets.main(flags)
    text = (tmp_path / "output").read_text()
    traces = json.loads(text)["traces"]
    assert "harvest" not in text and [len(traces[name]["32"]) for name in ("documents", "mrcr")] == [5, 1]
    assert all(len(reply) == 20 and len(reply[0]) == 9 for of in traces["documents"].values() for reply in of)
    right = {name: sum(s[0] == 0 for reply in of for s in reply) for name, of in traces["documents"].items()}
    assert right["whole"] == right["2048"] >= 90 > right["32"]  # bfloat16 may flip a near tie.
    line = budgets.tables(tmp_path / "output").splitlines()[3]
    assert line.startswith("| longbench | 1 |") and line.count(" / ") == 4

    (model / "model.safetensors").unlink()
    budgets._load.cache_clear()
    budgets.main(flags)
    assert (tmp_path / "output").read_text() == text


def test_a_passage_is_shown_only_once_it_is_quoted_and_within_the_budget():
    prompt, reply = list(range(5000)), [*range(9000, 9010), *range(2000, 2050)]
    found = list(budgets.copies(prompt, reply, budgets._lookup.Matcher()))
    for at, spans in enumerate(budgets.passages(1024, len(prompt), found)):
        seen = [token for start, stop in spans for token in (prompt + reply[:at])[start:stop]]
        assert len(seen) <= 1024 and (2060 in seen) == (at >= 10 + budgets.QUOTED)
