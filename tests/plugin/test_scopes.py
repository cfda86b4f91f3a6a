"""Which requests get the same scope, on SGLang's own request objects."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from spectre.link.protocol import SCOPE_BYTES
from spectre.plugin.target.scopes import Scopes
from tests.doubles.memory_fleet import SCOPE, World


def request(**namespace):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    return Req("id", "", [1, 2, 3], SamplingParams(max_new_tokens=50), **namespace)


def test_whatever_separates_sglangs_cache_separates_scopes():
    namespaces = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {"lora_id": "b"}]
    namespaces += [{"extra_key": "a", "cache_salt": "b"}, {"cache_salt": "ab"}, {"cache_salt": "None"}]
    namespaces += [{"cache_salt": "\ud800"}]
    scopes = Scopes(shares=True)
    first, again = ([scopes.of(request(**namespace)) for namespace in namespaces] for _ in range(2))
    assert first == again and len(set(first)) == len(namespaces)
    assert set(map(len, first)) == {SCOPE_BYTES}


def test_a_scope_cannot_be_computed_from_the_salt():
    assert len({Scopes(shares=True).of(request(cache_salt="a")) for _ in range(2)}) == 2


def test_a_target_without_a_prefix_cache_gives_none():
    assert Scopes(shares=False).of(request()) is None


@pytest.mark.parametrize("flushed", [True, False])
def test_a_flush_of_the_target_starts_new_scopes_and_empties_its_drafters(flushed):
    from spectre.plugin import lifecycle

    world = World()
    drafter, target = world.add_drafter(), world.add_target("hybrid")
    target.generate(world.prompts(1, 100), 10, SCOPE)
    role = mock.Mock(lifecycle.TargetRole, scopes=Scopes(shares=True))
    role.coordinator, role.contained = target.coordinator, contextlib.nullcontext()
    req = SimpleNamespace(extra_key=None, cache_salt=None)
    before = role.scopes.of(req)
    with mock.patch.object(lifecycle._Process, "role", role):
        lifecycle.renew_scopes(flushed)
    assert (role.scopes.of(req) != before) == flushed
    target.idle(0.1)
    assert (not drafter.engine.kv) == flushed
