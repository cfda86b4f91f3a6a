"""A plan cannot import the roles' checks, so its list is held to them here."""

from types import SimpleNamespace

import pytest

from spectre.plan import cautions, server
from spectre.plugin import validation
from spectre.plugin.target import graph_budget, widths
from spectre.settings import MAX_TREE_WIDTH, Settings, SettingsError
from tests.plan.rig import described


class Flags(SimpleNamespace):
    def __getattr__(self, name):
        usual = {"disaggregation_mode": "null", "moe_dense_tp_size": None}
        return usual.get(name, 1 if name.endswith("_size") else None)


@pytest.mark.parametrize("name", sorted({*cautions.REFUSED["target"], *cautions.REFUSED["draft"]}))
@pytest.mark.parametrize("role", cautions.REFUSED)
def test_a_plan_warns_of_a_flag_if_the_role_refuses_it(role, name):
    servers = {"target": described(), "draft": described(), role: described(**{name: 2})}
    try:
        validation._check_features(Flags(**{name: 2}), Settings(role))
        refusals = 0
    except SettingsError:
        refusals = 1
    assert len(list(cautions.refusals(*servers.values()))) == refusals


def test_attention_backends():
    assert cautions.VERIFYING_BACKENDS == validation._CHAIN_BACKENDS
    target = described(device="cuda", attention_backend="fa3", decode_attention_backend="flashmla")
    (refusal,) = cautions.refusals(target, described())
    assert "backend flashmla" in refusal


def test_a_plan_knows_the_trees_that_a_target_offers():
    assert server.MASKING_BACKENDS == graph_budget.MASKING_BACKENDS
    on_gpu = tuple(graph_budget.captured_trees(MAX_TREE_WIDTH)), graph_budget.TREE_ROWS
    assert on_gpu == (server.GPU_TREES, server.GPU_TREE_TOKENS)
    assert (widths._FREE_WIDTHS[1:], widths._FREE_TREE_BATCH) == (
        server.CPU_TREES,
        server.CPU_TREE_BATCH,
    )
