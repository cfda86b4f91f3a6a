"""The settings of two plain servers that a role would refuse, or that would cost drafts."""

import math
from collections.abc import Iterator, Sequence

from spectre.draft import tuning
from spectre.plan.pairing import Pairing
from spectre.plan.prediction import Pair
from spectre.plan.recording import draft_room
from spectre.plan.server import Server
from spectre.plan.timing import Timings
from spectre.settings import Settings

# SGLang's names for them. Each is in use if it is true, or a size above 1.
_BOTH = (
    *("pp_size", "enable_dp_attention", "attn_dp_size", "attn_cp_size", "dcp_size", "enable_pdmux"),
    *("enable_watermark", "dllm_algorithm", "enable_unified_memory", "enable_hisparse"),
    "enable_linear_replayssm",
)
REFUSED = {
    "target": (*_BOTH, "enable_mixed_chunk", "enable_two_batch_overlap"),
    "draft": (
        *(*_BOTH, "tp_size", "dp_size", "radix_cache_backend", "enable_flexkv", "enable_lora"),
        "enable_int8_mamba_checkpoint",
    ),
}
VERIFYING_BACKENDS = ("fa3", "fa4", "flashinfer", "triton", "trtllm_mha", "trtllm_mla")
_UNSTEADY = 1.3  # Passes that differ by more may all have been slowed.
_FEWEST_TOKENS = 500  # With fewer, the acceptance is uncertain by over two points.


def refusals(target: Server, drafter: Server) -> Iterator[str]:
    for role, server in (("target", target), ("draft", drafter)):
        for name in REFUSED[role]:
            value = server.info.get(name)
            if (value or 1) > 1 if name.endswith("_size") else value:
                yield f"The {role} role refuses --{name.replace('_', '-')}; start {server.name} without it."
    backends = {target.info.get(f"{phase}attention_backend") for phase in ("", "prefill_", "decode_")}
    for backend in () if target.is_cpu else sorted(backends - {None, *VERIFYING_BACKENDS}, key=str):
        yield f"The target role refuses attention backend {backend}; use {', '.join(VERIFYING_BACKENDS)}."


def about_settings(target: Server, drafter: Server, pairing: Pairing) -> Iterator[str]:
    if unmatched := pairing.unmatched:
        yield (
            f"The drafter lacks {len(unmatched)} of the target's added tokens, such as {unmatched[0]}, and "
            "never drafts them."
        )
    if drafter.is_recurrent:
        yield "A recurrent drafter prepares no branches, reuses no prefix and takes turns with its own users."
    if target.info.get("disable_radix_cache"):
        yield "With --disable-radix-cache on the target, the drafter reuses no prefix; remove it if you can."
    if target.is_cpu and not target.info.get("disable_overlap_schedule", True):
        yield "On a CPU, overlap hides nothing; start both servers with --disable-overlap-schedule."
    if target.replicas > 1:
        yield f"The figures assume such a drafter for each of the target's {target.replicas} replicas."


def about_load(pair: Pair, concurrencies: Sequence[int]) -> Iterator[str]:
    users = max(concurrencies)
    batch, settings = pair.batch_at(users), Settings("draft")
    if (running := batch * pair.target.replicas) < users:
        limit = "--max-running-requests" if batch == pair.target.most_running else "--max-total-tokens"
        yield f"The target runs {running} of {users} requests at once; raise its {limit}."
    if batch > pair.draft_sequences:
        fix = f"its --max-running-requests to {math.ceil(batch / tuning.ROW_SHARE)}"
        fix += " and its --max-mamba-cache-size" * pair.drafter.is_recurrent
        fix += f", and --spectre-max-batch-size on both to {batch}" if batch > settings.max_batch_size else ""
        yield f"The drafter would draft for {pair.draft_sequences} of {batch} requests; raise {fix}."
    if (needed := math.ceil(batch * pair.mean_draft_tokens)) > pair.draft_tokens:
        yield (
            f"{batch} requests need {needed:,} tokens of the drafter's KV, and its default share holds "
            f"{pair.draft_tokens:,}; raise its --spectre-kv-share or --max-total-tokens."
        )
    if cut := sum(len(pair.view(each)) < len(each.prompt) for each in pair.transcripts):
        yield (
            f"The drafter holds {draft_room(pair.drafter):,} tokens of a request, so it saw only the ends of "
            f"{cut} of {len(pair.transcripts)} prompts; raise its --context-length or --max-total-tokens."
        )
    if (tokens := sum(len(each.reply) for each in pair.transcripts)) < _FEWEST_TOKENS:
        yield f"The figures rest on only {tokens} tokens; raise --num-prompts or --max-tokens."


def about_timings(server: Server, timings: Timings) -> Iterator[str]:
    if timings.spread > _UNSTEADY:
        yield f"The times of {server.name} varied by {timings.spread - 1:.0%}; plan again when it is quiet."
