"""The settings of two plain servers that a role would refuse, or that would cost drafts."""

import math
from collections.abc import Iterator

from spectre.draft import tuning
from spectre.plan.prediction import Pair
from spectre.plan.server import Server
from spectre.policy.context import FIRST_BUDGET
from spectre.settings import Settings

# SGLang's names for them. Each is in use if it is true, or a size above 1.
_BOTH = (
    *("pp_size", "attn_cp_size", "dcp_size", "enable_pdmux", "enable_watermark", "dllm_algorithm"),
    *("enable_unified_memory", "enable_hisparse", "enable_linear_replayssm"),
)
REFUSED = {
    "target": (*_BOTH, "enable_mixed_chunk", "enable_two_batch_overlap", "elastic_ep_backend"),
    "draft": (
        *(*_BOTH, "moe_a2a_backend", "radix_cache_backend", "enable_flexkv"),
        *("enable_int8_mamba_checkpoint", "enable_dp_attention", "attn_dp_size"),
    ),
}
VERIFYING_BACKENDS = ("fa3", "fa4", "flashinfer", "triton", "trtllm_mha", "trtllm_mla")


def refusals(target: Server, drafter: Server) -> Iterator[str]:
    for role, server in (("target", target), ("draft", drafter)):
        for name in REFUSED[role]:
            value = server.info.get(name)
            if (value or 1) > 1 if name.endswith("_size") else value and value != "none":
                yield f"The {role} role refuses --{name.replace('_', '-')}; start {server.name} without it."
    backends = {target.info.get(f"{phase}attention_backend") for phase in ("", "prefill_", "decode_")}
    for backend in () if target.is_cpu else sorted(backends - {None, *VERIFYING_BACKENDS}, key=str):
        yield f"The target role refuses attention backend {backend}; use {', '.join(VERIFYING_BACKENDS)}."


def warnings(pair: Pair, users: int) -> Iterator[str]:
    target, drafter, batch = pair.target, pair.drafter, pair.batch_at(users)
    if drafter.is_recurrent:
        yield "A recurrent drafter prepares no branches, reuses no prefix and takes turns with its own users."
    if target.info.get("disable_radix_cache"):
        yield "With --disable-radix-cache on the target, the drafter reuses no prefix; remove it if you can."
    if target.replicas > drafter.replicas:
        yield f"The figures assume a replica of the drafter for each of the target's {target.replicas}."
    if (running := batch * target.replicas) < users:
        limit = "--max-running-requests" if batch == target.most_running else "--max-total-tokens"
        yield f"The target runs {running} of {users} requests at once; raise its {limit}."
    if (batch := -(-batch // pair.drafters_for(batch))) > drafter.draft_sequences:
        fix = f"its --max-running-requests to {math.ceil(batch / tuning.ROW_SHARE)}"
        fix += " and its --max-mamba-cache-size" * drafter.is_recurrent
        fix += f", and --spectre-max-batch-size on both to {batch}" * (
            batch > Settings("draft").max_batch_size
        )
        yield f"The drafter would draft for {drafter.draft_sequences} of {batch} requests; raise {fix}."
    if (needed := math.ceil(batch * pair.seen_length)) > drafter.draft_tokens:
        yield (
            f"{batch} requests need {needed:,} tokens of the drafter's KV, and its default share holds "
            f"{drafter.draft_tokens:,}; raise its --spectre-kv-share or --max-total-tokens."
        )
    if cut := sum(
        min(len(r.prompt), FIRST_BUDGET) + len(r.reply) > drafter.draft_room for r in pair.recordings
    ):
        yield (
            f"The drafter holds {drafter.draft_room:,} tokens of a request, so it saw only the ends of "
            f"{cut} of {len(pair.recordings)} prompts; raise its --context-length or --max-total-tokens."
        )
