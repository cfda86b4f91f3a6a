"""Rounds whose requests differ in length, and replies compared in all but their timing."""

import base64
import contextlib
import re
import uuid

import numpy as np
import pytest

from rigs.traffic import prompt_of, stream

# Ids, times, and counts of the drafts themselves
_INCIDENTAL = re.compile(r"id|created(_at)?|spec_.*|.*(_ts|_time|latency|duration|throughput)")


@contextlib.contextmanager
def ragged_rounds(target):
    """Every round of the block begins with a request that has no drafts, and some have accepted drafts."""
    request = {"rid": uuid.uuid4().hex}
    opted_out = {"ignore_eos": True, "custom_params": {"spectre": False}}
    with (
        target.slowed(0.02),
        contextlib.closing(stream(target, prompt_of(0), 900, request, **opted_out)) as chunks,
    ):
        next(chunks)
        accepted = target.accepted_from_drafters()
        try:
            yield
        finally:
            target.post("/abort_request", request)
        *_, last = chunks
    meta = last["meta_info"]
    assert meta["finish_reason"]["type"] == "abort", "it ended early, so the rounds may not have been ragged"
    assert not meta.get("spec_num_correct_drafts")
    assert target.accepted_from_drafters() > accepted


def assert_alike(got, expected, path="reply"):
    """Nested JSON, with floats as near as two shapes of one forward come."""
    if isinstance(expected, dict):
        # A server with metrics says more.
        for key in (key for key in expected if not _INCIDENTAL.fullmatch(key)):
            assert key in got, f"{path}.{key}"
            assert_alike(got[key], expected[key], f"{path}.{key}")
    elif path.endswith("val_flat_b64"):
        floats = (np.frombuffer(base64.b64decode(each), np.float32).tolist() for each in (got, expected))
        assert_alike(*floats, f"{path}.decoded")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), path
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_alike(*pair, f"{path}[{index}]")
    else:
        assert got == (pytest.approx(expected, abs=2e-3) if isinstance(expected, float) else expected), path
