"""Local stand-ins for the data sets that the experiments would download."""

import json

_TURNS = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
_ROWS = {
    "gsm8k": {"question": "What is 2 + 2?", "answer": "#### 4"},
    "sharegpt": {"id": "a", "conversations": _TURNS},
    "spec-bench": {"question_id": 1, "category": "summarization", "turns": ["News of the day. " * 140]},
}


def write_datasets(folder):
    """Returns the experiments' flags that name them."""
    flags = []
    for name, row in _ROWS.items():
        (folder / f"{name}.jsonl").write_text((json.dumps(row) + "\n") * 128)
        flags += [f"--{name}", str(folder / f"{name}.jsonl")]
    return flags
