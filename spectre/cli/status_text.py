"""A server's status in words."""

from typing import Any

from spectre.cli import printable
from spectre.policy.tuning import WORTHWHILE_GAIN
from spectre.target import causes
from spectre.target.state_log import ADVICE

_EXPLANATIONS = {
    causes.OFF: "spectre control switched it off, and its --speculation on brings it back",
    causes.NO_DRAFTER: "none can be reached, so drafts can come only from a request's own text",
    causes.UNMEASURED: "send requests that are a few dozen tokens long, then look again",
    causes.LOW_ACCEPTANCE: "the drafter seldom guesses right; use a closer model, or let it see more context",
    causes.FEW_COPIES: "replies seldom repeat their request's text, which is all that this target drafts "
    "from; spectre control --add-drafter gives it a drafter",
    causes.TOO_SLOW: "drafts take longer than they save; use a smaller model, or give it less other work",
    causes.PREFILLING: "requests decode plainly until it has read their prompts; "
    "--spectre-context-keep shortens those",
    causes.BATCH_TOO_LARGE: "with so many requests at once, checking drafts takes longer than they save",
    causes.VERIFY_TOO_COSTLY: "on this device and attention backend checking drafts takes longer than "
    "they save, even for one request",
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
    diagnosis, gain = status["diagnosis"], status["last_minute"]["gain"]
    if diagnosis == causes.OFF:
        return f"Speculation is off: {explain(diagnosis)}."
    if diagnosis == causes.UNMEASURED:
        return f"Speculation is not measured yet: {explain(diagnosis)}."
    if diagnosis == causes.HELPING:
        return f"Speculation is helping: about {gain:.2f}× plain decoding in the last minute."
    if (gain or 0.0) >= WORTHWHILE_GAIN and not any(d["state"] == "up" for d in status["drafters"]):
        return f"No drafter is helping now: {diagnosis} ({explain(diagnosis)})."
    return f"Speculation is not helping: {diagnosis} ({explain(diagnosis)})."


def _describe_last_minute(recent: dict[str, Any]) -> list[str]:
    lines = []
    if recent["tokens"]:
        gain = "gain not measured" if recent["gain"] is None else f"{recent['gain']:.2f}× plain decoding"
        lines.append(
            f"  last minute: {gain}, accepted length {recent['accepted_length']:.2f}, "
            f"{recent['drafted_token_share']:.0%} of {recent['tokens']} tokens had drafts"
        )
    if recent["gain"] is not None:
        whole = recent["gain_with_prefill"]
        lines.append(f"  with the time to read prompts, which drafts do not shorten: {whole:.2f}×")
    shares = [(name, part) for name, part in recent["held_back"].items() if name != causes.UNMEASURED]
    if held_back := [f"{part:.0%} {name}" for name, part in shares if part >= 0.005]:
        lines.append(f"  traffic that gained nothing: {', '.join(held_back)}")
    return lines


def describe_unusable(drafter: dict[str, Any]) -> str:
    state = drafter["state"]
    release = (
        f", with SPECTRE {drafter['release']}" if state == "version mismatch" and drafter["release"] else ""
    )
    return f"drafter {drafter['address']}: {state}{release} ({explain(state)})"


def _describe_target(status: dict[str, Any], is_verbose: bool) -> list[str]:
    lines = [f"Target in mode {status['mode']}, SPECTRE {status['release']}", _verdict(status)]
    lines += _describe_last_minute(status["last_minute"])
    for drafter in status["drafters"]:
        usable = f"drafter {drafter['address']}: up (drafting for {plural(drafter['sequences'], 'request')})"
        lines.append(f"  {usable if drafter['state'] == 'up' else describe_unusable(drafter)}")
    if status["lookup_only"]:
        lines.append("  drafters: none, so drafts are copied from each request's own text")
    if is_verbose or not status["self_check"].startswith(("passed", "skipped")):
        lines.append(f"  self-check: {status['self_check']}")
    return lines + (_details_of_target(status) if is_verbose else [])


def _details_of_target(status: dict[str, Any]) -> list[str]:
    live, totals = status["live"], status["totals"]
    lines = [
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


def _describe_drafter(status: dict[str, Any], is_verbose: bool) -> list[str]:
    limits, totals = status["limits"], status["totals"]
    drained = ", drained until spectre control --resume" if status["drained"] else ""
    lines = [
        f"Drafter{', leaving' if status['leaving'] else drained}, SPECTRE {status['release']}",
        f"  listens on {status['address']}",
        f"  drafts for {status['sequences']} of at most {limits['sequences']} requests, "
        f"which hold {status['kv_tokens']} of {limits['kv_tokens']} KV tokens",
        f"  serves its own users {status['native_load']:.0%} of the time",
    ]
    for target in status["targets"]:
        steps = f", {target['steps']} steps" * is_verbose
        detail = target["reason"] or plural(target["sequences"], "request") + steps
        lines.append(f"  target {target['id']}: {target['state']} ({detail})")
    if not status["targets"]:
        lines.append("  no target is connected")
    if refused := totals["refused_sequences"]:
        lines.append(f"  since its start, it had no room for a request {plural(refused, 'time')}")
    if failures := status["link"]["auth_failures"]:
        lines.append(f"  since its start, {plural(failures, 'connection')} had no key or a wrong one")
    if is_verbose:
        lines.append(f"  {totals['steps']} steps, {totals['valve_openings']} valve openings")
    return lines


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def describe(statuses: list[dict[str, Any]], is_verbose: bool = False) -> str:
    blocks = []
    for rank, status in enumerate(statuses):
        lines = (_describe_target if status["role"] == "target" else _describe_drafter)(status, is_verbose)
        lines += [f"  switched off: {sentence}" for sentence in status["switched_off"]]
        blocks.append((f"Rank {rank}: " if len(statuses) > 1 else "") + "\n".join(map(printable, lines)))
    return "\n\n".join(blocks)
