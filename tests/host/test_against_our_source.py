"""Our tables hold every name of SGLang's that we use, and no other.

The scan knows names, not types. So an attribute passes if anything of ours or of a library's has its name,
except where the variable's own name tells which of SGLang's classes it holds.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import fnmatch
import importlib.metadata
import logging
import pathlib
import re
import socket

import numpy as np
import prometheus_client
import psutil
import pytest
import torch

from spectre.host.release import tables
from tests.host import reach
from tests.host.installed import MEMBERS, MODULE_OF, SERVER_SIDE, find, has_member, is_record, read

TABLE = pathlib.Path(tables.__file__).name
LIBRARY_TYPES = (
    *(bytes, dict, float, int, list, set, slice, str, type, OSError, collections.Counter, collections.deque),
    *(argparse.ArgumentParser, concurrent.futures.Executor, contextlib.ExitStack, dataclasses.Field),
    *(importlib.metadata.EntryPoint, logging.Logger, pathlib.Path, re.Pattern, socket.socket),
    *(np.ndarray, torch.Tensor, torch.device, torch.dtype, torch.nn.Module, torch.cuda.Event),
    *(torch.cuda.Stream, psutil.Process, prometheus_client.Gauge),
)
# Those that no class lists
LIBRARY_NAMES = {
    *("Event", "is_available"),  # torch's device modules
    "architectures",  # Transformers' configs
    *("add_route", "client", "headers", "stream"),  # Starlette
    "malloc_trim",  # glibc
    *("origin", "path"),  # importlib
    *("convert_ids_to_tokens", "eos_token_id", "is_fast"),  # a Hugging Face tokenizer
    *("get_added_vocab", "get_vocab"),
}
# Set on objects of other classes, by us and for us
OUR_ADDITIONS = re.compile(r"_spectre\w*|panel")
_HOLDERS = {
    "managers.scheduler.Scheduler": "scheduler _scheduler",
    "managers.schedule_batch.Req": "req",
    "managers.schedule_batch.ScheduleBatch": "batch last_batch running_batch",
    "model_executor.forward_batch_info.ForwardBatch": "forward_batch",
    "model_executor.model_runner.ModelRunner": "model_runner runner _runner",
    "configs.model_config.ModelConfig": "model_config model_config_of",
    "mem_cache.memory_pool.ReqToTokenPool": "req_to_token_pool",
    "mem_cache.base_prefix_cache.BasePrefixCache": "tree_cache",
    "sampling.sampling_params.SamplingParams": "sampling_params",
    "sampling.sampling_batch_info.SamplingBatchInfo": "sampling_info",
    "server_args.ServerArgs": "args resolving_view",
}
CLASS_HELD_BY = {name: owner for owner, names in _HOLDERS.items() for name in names.split()} | {
    name: f"{module.removeprefix('srt.')}.{name}"
    for name, module in MODULE_OF.items()
    if name[0].isupper() or name == "choices"
}


@pytest.fixture(scope="module")
def used():
    return read(*SERVER_SIDE)


@pytest.fixture(scope="module")
def known():
    ours = read(*SERVER_SIDE, "settings.py", "link/*.py", "target/**/*.py", "draft/**/*.py").defined
    return ours | LIBRARY_NAMES | {name for kind in LIBRARY_TYPES for name in dir(kind)}


def unlisted(used, known):
    listed, problems = set().union(*MEMBERS.values()), []
    for use in [*used.uses, *_fields_given(used), *_overridden(used)]:
        owner = CLASS_HELD_BY.get(use.holder)
        if OUR_ADDITIONS.fullmatch(use.name) or use.name in MEMBERS.get(owner, ()):
            continue
        if owner:
            problems.append(f'{use.place}: {use.holder}.{use.name}: add "{use.name}" to MEMBERS["{owner}"]')
        elif use.name not in listed and use.name not in known:
            problems.append(
                f'{use.place}: {use.holder}.{use.name}: add "{use.name}" to MEMBERS under its class, '
                "or to this test's LIBRARY_NAMES if it is not SGLang's"
            )
    return problems + [
        f'{place}: add "{name}" to IMPORTS' for name, place in used.imported.items() if name not in MODULE_OF
    ]


def _fields_given(used):
    """The keywords that name a field. Those of other calls are pinned by the signature."""
    for use in used.keywords:
        if use.holder == "declare_resolution":
            yield reach.Use("args", use.name, use.place)
        elif use.holder in CLASS_HELD_BY and is_record(_class_of(use.holder)):
            yield use


def _overridden(used):
    """A name that two bases share needs listing under only one, and a constructor is always pinned."""
    inherited = [use for use in used.overrides if has_member(_class_of(use.holder), use.name)]
    listed = {(use.place, use.name) for use in inherited if use.name in MEMBERS.get(_owner(use), ())}
    return [use for use in inherited if (use.place, use.name) not in listed and use.name != "__init__"]


def _owner(use):
    return CLASS_HELD_BY[use.holder]


def _class_of(name):
    return find(f"srt.{CLASS_HELD_BY[name]}")


def unused(used, members, imports):
    names = used.defined | used.words
    uses = collections.defaultdict(set)
    for use in used.uses:
        uses[use.name].add(CLASS_HELD_BY.get(use.holder))
    return [
        f'remove "{name}" from MEMBERS["{owner}"]'
        for owner, listed in members.items()
        for name in sorted(listed - names)
        if not uses[name] & {owner, None} and not any(fnmatch.fnmatch(name, p) for p in used.patterns)
    ] + [f'remove "{name}" from IMPORTS["{imports[name]}"]' for name in imports if name not in used.imported]


def test_all_that_we_use_is_listed(used, known):
    problems = unlisted(used, known)
    assert not problems, "\n".join([f"In {TABLE}:", *problems])


def test_all_that_is_listed_is_used(used):
    problems = unused(used, MEMBERS, MODULE_OF)
    assert not problems, "\n".join([f"In {TABLE}:", *problems])


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("pool._hidden_store", '"_hidden_store" to MEMBERS under its class'),
        ("getattr(pool, '_hidden_store', None)", '"_hidden_store" to MEMBERS under its class'),
        ("pool.hidden_store = 1", '"hidden_store" to MEMBERS under its class'),
        ("self._scheduler.shape", '"shape" to MEMBERS["managers.scheduler.Scheduler"]'),
        ("from spectre.host import ForwardMode\nForwardMode.IDLE", '"IDLE" to MEMBERS["model_executor.'),
        ("from spectre.host import ReqKvInfo\nReqKvInfo(x=1)", '"x" to MEMBERS["manag'),
        (
            "from spectre.host import FutureMap\nclass A(FutureMap):\n def stash_bonus_tokens(): ...",
            '"stash_bonus_tokens" to MEMBERS[',
        ),
        ("from spectre.host import Engine", '"Engine" to IMPORTS'),
    ],
)
def test_a_new_reach_is_named_with_its_place(known, source, advice):
    (problem,) = unlisted(reach.scan({"new.py": source}), known)
    assert problem.startswith("new.py:")
    assert f"add {advice}" in problem


def test_an_entry_that_nothing_uses_is_named():
    used = reach.scan({"new.py": "from spectre.host import Req\nreq.rid, scheduler.tokenizer"})
    members = {"managers.schedule_batch.Req": {"rid", "tokenizer"}}
    assert unused(used, members, {"Req": "here", "envs": "there"}) == [
        'remove "tokenizer" from MEMBERS["managers.schedule_batch.Req"]',
        'remove "envs" from IMPORTS["there"]',
    ]
