"""A server's status in words."""

from typing import Any

from spectre.cli import printable
from spectre.target import causes
from spectre.target.state_log import ADVICE

_EXPLANATIONS = {
    causes.OFF: "spectre control switched it off, and its --speculation on brings it back",
    causes.NO_DRAFTER: "none can be reached, so drafts can come only from a request's own text",
    causes.UNMEASURED: "send requests that run for a few rounds, then look again",
    causes.LOW_ACCEPTANCE: "the drafter seldom guesses right; use a closer model, or let it see more context",
    causes.FEW_COPIES: "replies seldom repeat their request's text, which is all that this target drafts "
    "from; spectre control --add-drafter gives it a drafter",
    causes.TOO_SLOW: "drafts take longer than they save; use a smaller model, or give it less other work",
    causes.PREFILLING: "requests decode plainly until it has read their prompts; "
    "--spectre-context-keep shortens those",
    causes.BATCH_TOO_LARGE: "at this batch size a wider verify costs more than the drafts save",
    causes.VERIFY_TOO_COSTLY: "on this device and attention backend a wider verify costs more than "
    "the drafts save, even for one request",
}
_UNDRAFTED = {
    "opted_out": "requests opt out, with the X-Request-Id-Spectre header or in custom_params",
    "not_opted_in": "the target has --spectre-opt-in, and requests lack the header X-Request-Id-Spectre: on",
    "short": "replies of one or two tokens end before a draft could help",
    causes.DRAFTER_FULL: "the drafter has no room for them; raise its --spectre-kv-share or "
    "--spectre-max-batch-size, or add a drafter",
    causes.OVER_MAX_BATCH_SIZE: "more requests run than the target's --spectre-max-batch-size; raise it",
}


def explain(cause: str) -> str:
    if cause.startswith(causes.UNDRAFTED):
        return _UNDRAFTED.get(cause.removeprefix(causes.UNDRAFTED), "such requests decode plainly")
    return _EXPLANATIONS.get(cause) or ADVICE.get(cause, "see the server's log")


def _verdict(status: dict[str, Any]) -> str:
    diagnosis = status["diagnosis"]
    if diagnosis == causes.OFF:
        return f"Speculation is off: {explain(diagnosis)}."
    if diagnosis == causes.UNMEASURED:
        return f"Speculation is not measured yet: {explain(diagnosis)}."
    if diagnosis != causes.HELPING:
        return f"Speculation is not helping: {diagnosis} ({explain(diagnosis)})."
    gain = status["last_minute"]["gain"]
    return f"Speculation is helping: about {gain:.2f}× plain decoding in the last minute."


def _describe_last_minute(recent: dict[str, Any]) -> list[str]:
    lines = []
    if recent["tokens"]:
        gain = "gain not measured" if recent["gain"] is None else f"{recent['gain']:.2f}× plain decoding"
        lines.append(
            f"  last minute: {gain}, accepted length {recent['accepted_length']:.2f}, "
            f"{recent['drafted_token_share']:.0%} of {recent['tokens']} tokens had drafts"
        )
    if held_back := {name: part for name, part in recent["held_back"].items() if name != causes.UNMEASURED}:
        shares = {"with drafts": recent["drafted_share"]} | held_back
        lines.append(
            "  requests' rounds: " + ", ".join(f"{part:.0%} {name}" for name, part in shares.items())
        )
    return lines


def _describe_target(status: dict[str, Any]) -> list[str]:
    live, totals = status["live"], status["totals"]
    lines = [f"Target in mode {status['mode']}", _verdict(status)]
    lines += _describe_last_minute(status["last_minute"])
    if "self_check" in status:
        lines.append(f"  self-check: {status['self_check']}")
    for drafter in status["drafters"]:
        state = drafter["state"]
        detail = f"{drafter['sequences']} sequences" if state == "up" else ADVICE.get(state, "")
        lines.append(f"  drafter {drafter['address']}: {state} ({detail})")
    lines += [
        f"  rounds: {_counts(status['rounds'])}",
        f"  latest: batch {live['batch']}, width {live['width']}, fan-out {live['fanout']}, "
        f"r {live['r']:.2f}, r* {live['r_star']:.2f}, "
        f"draft step {live['draft_step_seconds'] * 1e3:.1f} ms, verify {live['verify_seconds'] * 1e3:.1f} ms",
        f"  drafts: {totals['accepted_tokens']} of {totals['drafted_tokens']} accepted, "
        f"{totals['timeouts']} timeouts, {totals['breaker_trips']} breaker trips",
    ]
    if status["without_drafts"]:
        lines.append(f"  requests without drafts: {_counts(status['without_drafts'])}")
    return lines


def _describe_drafter(status: dict[str, Any]) -> list[str]:
    limits, totals = status["limits"], status["totals"]
    drained = ", drained until spectre control --resume" if status["drained"] else ""
    lines = [
        "Drafter, leaving" if status["leaving"] else f"Drafter{drained}",
        f"  holds {status['sequences']} of {limits['sequences']} sequences, "
        f"{status['kv_tokens']} of {limits['kv_tokens']} KV tokens",
        f"  its own requests are present {status['native_load']:.0%} of the time",
        f"  {totals['steps']} steps, {totals['valve_openings']} valve openings, "
        f"{totals['refused_sequences']} refusals, {status['link']['auth_failures']} failed handshakes",
    ]
    for target in status["targets"]:
        detail = target["reason"] or f"{target['sequences']} sequences, {target['steps']} steps"
        lines.append(f"  target {target['id']}: {target['state']} ({detail})")
    return lines if status["targets"] else [*lines, "  no target is connected"]


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def describe(statuses: list[dict[str, Any]]) -> str:
    blocks = []
    for rank, status in enumerate(statuses):
        lines = _describe_target(status) if status["role"] == "target" else _describe_drafter(status)
        lines += [f"  switched off: {sentence}" for sentence in status.get("switched_off", ())]
        blocks.append((f"Rank {rank}: " if len(statuses) > 1 else "") + "\n".join(map(printable, lines)))
    return "\n\n".join(blocks)
