"""Joins the target's policy to SGLang's requests and tensors, on an attention group's first rank."""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from spectre.host import get_serving
from spectre.link.endpoints import Directory, is_same_user_only
from spectre.link.keys import load_target_keys
from spectre.link.orders import Order, Refusal
from spectre.link.transport import Dealer
from spectre.link.vocabulary import Vocabulary
from spectre.plugin.containment import Containment
from spectre.plugin.stopwatch import Stamp, has_queue, seconds_between, stamp
from spectre.plugin.target.connections import Connections
from spectre.plugin.target.eligibility import (
    Traffic,
    reason_to_go_without_drafts,
    sampling_of,
    text_of_prompt,
)
from spectre.plugin.target.scopes import Scopes
from spectre.policy.values import NO_DRAFT, Layout
from spectre.settings import MODES, NO_DRAFTERS, RELEASE, Settings
from spectre.target.coordinator import Coordinator
from spectre.target.fleet import Fleet
from spectre.target.report import diagnose, report
from spectre.target.requests import Request
from spectre.target.round import Proposal, VerifyResult

logger = logging.getLogger(__name__)

_DIAGNOSIS_STEADY_SECONDS = 10.0
_PAUSE_SECONDS = 0.1  # A longer gap between two rounds is no part of what a round costs.


@dataclass
class _InFlight:
    """A forward whose tokens are on their way to the host. A prefill has no `proposal` or `counts`."""

    prefilled: list[Request | None]
    proposal: Proposal | None
    tokens: torch.Tensor
    counts: torch.Tensor | None
    copied: Stamp
    # T_T runs from here to `copied`. After another round it takes in the host's work between the two.
    started: Stamp | None = None
    last_round_ended: Stamp | None = None
    # A round is counted once it has both. Under overlap either may come first.
    result: VerifyResult | None = None
    delivered: list[int] | None = None


class TargetRole:
    """Under overlap `req.output_ids` is a round behind, so the core keeps its own history."""

    def __init__(self, scheduler: Any, settings: Settings, vocabulary: Vocabulary, self_check: str) -> None:
        self._worker = scheduler.draft_worker
        self._self_check = self_check
        self._device = scheduler.device_module
        self._settings = settings
        self._width = self._worker.widest
        self._has_default_width = self._width == settings.default_width
        # `req.seqlen` may be a round behind.
        self._last_wide_length = self._worker.widths.longest_sequence - 2 * self._width
        self.link = Dealer(load_target_keys(settings.keys) if settings.keys else None)
        self._vocab_size = scheduler.model_config.vocab_size
        fleet = Fleet(self.link, time.monotonic, vocabulary, self._vocab_size)
        widths = self._worker.widths
        self.coordinator = Coordinator(settings, self._layout(self._width), fleet)
        self._can_verify = widths.usable != [1]
        self.coordinator.switch(self._can_verify)
        directory = Directory(settings.drafter_addresses, same_user=is_same_user_only(settings))
        self._connections = Connections(directory, self.link, fleet)
        self.switched_off = widths.switched_off
        self._say_why_no_trees()
        self.contained = Containment(self._recover, "the running requests go on without drafts")
        self._traffic = Traffic(expects_warm_up=not get_serving().skip_server_warmup)
        self.scopes = Scopes(shares=not scheduler.disable_radix_cache)
        self._requests = self.coordinator.requests
        self._without_drafts: Counter[str] = Counter()
        self._in_flight: deque[_InFlight] = deque()
        self._proposal = Proposal([], [])
        self._rounds_with_room = 0
        self._started: Stamp | None = None
        self._last_round_ended: Stamp | None = None
        self._hides_host = scheduler.enable_overlap and has_queue(self._device)
        self._host_seconds = {False: 0.0, True: 0.0}  # of the last round, by whether it was synchronous
        self._forwards: Counter[tuple[int, bool]] = Counter()  # by width, and whether a graph was replayed
        self._tree_rounds = 0
        self._diagnosis = self._logged_diagnosis = diagnose(self.coordinator)
        self._diagnosed = 0.0
        lookup = "on" if settings.has_lookup else "off"
        named = ", ".join(directory.named()) or NO_DRAFTERS
        logger.info(
            "SPECTRE %s target in mode %s, lookup %s, drafters: %s", RELEASE, settings.mode, lookup, named
        )
        self._connections.refresh()

    def take_turn(self, running_batch: Any, last_batch: Any) -> None:
        if running_batch.is_empty():
            self._catch_up(lag=len(self._in_flight) if last_batch and last_batch.reqs else 0)
            self.coordinator.fleet.tend()

    def housekeep(self) -> None:
        self._connections.refresh()
        self.coordinator.fleet.tend()
        diagnosis, now = diagnose(self.coordinator), time.monotonic()
        if diagnosis != self._diagnosis:
            self._diagnosis, self._diagnosed = diagnosis, now
        elif diagnosis != self._logged_diagnosis and now - self._diagnosed > _DIAGNOSIS_STEADY_SECONDS:
            self._logged_diagnosis = diagnosis
            logger.info("SPECTRE speculation: %s", diagnosis)

    def before_prefill(self, batch: Any) -> None:
        self.introduce(batch.reqs)
        self._started = stamp(self._device)

    def introduce(self, reqs: list[Any]) -> None:
        self._rounds_with_room = 0
        with self.contained:
            new = [req for req in reqs if req not in self._requests.by_key]
            self.coordinator.introduce([self._open(req) for req in new])

    def after_prefill(self, batch: Any, tokens: torch.Tensor) -> None:
        with self.contained:
            # A request in the middle of a chunked prefill has sampled nothing real.
            known = self._requests.by_key
            self._launch(
                [None if req is batch.chunked_req else known.get(req) for req in batch.reqs], None, tokens
            )
            self._catch_up(lag=8)

    def before_verify(self, reqs: list[Any], may_draft: bool) -> Proposal:
        # A request that has just finished may still be in the batch.
        requests = [request or Request([]) for request in map(self._requests.by_key.get, reqs)]
        self._proposal = Proposal(requests, [NO_DRAFT] * len(reqs))
        with self.contained:
            widest = self._worker.widths.widest_at(len(reqs))
            trees = self._worker.widths.trees.offered
            if self._width < self._worker.widest:  # The operator has narrowed it since the start.
                trees = tuple(width for width in trees if width <= self._width)
            self._proposal = self.coordinator.propose(
                requests, self._catch_up, widest, may_draft, trees=trees
            )
        self._started = stamp(self._device)
        return self._proposal

    @property
    def wants_drafts(self) -> bool:
        return self._settings.mode != "auto" or self.coordinator.policy.current.width > 1

    @property
    def is_timing(self) -> bool:
        """Whether the policy waits to time a plain step."""
        return self.coordinator.policy.is_timing

    def widen(self, width: int, is_timing: bool) -> Proposal:
        """To that of another attention group. The policy must learn the cost of the verify that does run."""
        shape = self._proposal.shape._replace(tokens=width * len(self._proposal.requests))
        plan = self._proposal.plan._replace(is_plain=False)
        self._proposal = structs.replace(self._proposal, width=width, shape=shape, plan=plan)
        self.coordinator.policy.is_timing |= is_timing
        return self._proposal

    def after_verify(self, result: Any) -> None:
        with self.contained:
            width = self._proposal.width
            self._forwards[width, bool(result.can_run_cuda_graph)] += 1
            self._tree_rounds += self._proposal.is_tree
            self._launch([], self._proposal, result.next_token_ids.view(-1, width), result.accept_lens)
            result._spectre_round = self._in_flight[-1]

    def after_delivery(self, result: Any, delivered: list[int]) -> None:
        """Takes how many of the round's tokens each reply got."""
        with self.contained:
            result._spectre_round.delivered = delivered
            self._count(result._spectre_round)

    def close(self, req: Any) -> None:
        with self.contained:
            self.coordinator.close(req)

    def apply(self, order: Order) -> list[str]:
        """Returns what now holds. What can be refused goes first."""
        if order.speculation and not self._can_verify:
            raise Refusal("no verify passed this server's self-check; try another --attention-backend")
        outcomes = []
        if order.add_drafters or order.remove_drafters:
            outcomes += self._connections.change(order.add_drafters, order.remove_drafters)
            self.coordinator.expect_drafters(bool(self._connections.directory.named()))
        if order.mode is not None:
            if order.mode != self._settings.mode:
                self._adopt(settings := replace(self._settings, mode=order.mode), self._width_for(settings))
            outcomes.append(f"the mode is {order.mode}, with a width of up to {self._width}")
        if order.speculation is not None:
            self.coordinator.switch(order.speculation)
            outcomes.append(f"speculation is {'on' if order.speculation else 'off'}")
        elif not self.coordinator.is_on:
            outcomes.append("speculation is still off")
        return outcomes

    def retune(self, changes: dict[str, Any]) -> None:
        settings, width = self._settings, int(changes.pop("width", self._width))
        if "mode" in changes:
            settings = replace(settings, mode=dict(enumerate(MODES)).get(changes.pop("mode"), "unknown"))
        if "context_keep" in changes:
            settings = replace(settings, context_keep=changes.pop("context_keep") or None)
        if "lookup" in changes:
            settings = replace(settings, no_lookup=not changes.pop("lookup"))
        if changes:
            raise ValueError(f"a target has no setting {next(iter(changes))}")
        self._adopt(settings, width)

    def status(self) -> dict[str, Any]:
        status = report(self.coordinator)
        status["totals"]["internal_errors"] = self.contained.errors
        status["drafters"] += [
            {"address": name, "state": "unresolved", "release": None, "breaker_open": False, "sequences": 0}
            for name in self._connections.directory.unresolved()
        ]
        return status | {
            "without_drafts": dict(self._without_drafts),
            "self_check": self._self_check,
            "switched_off": self.switched_off,
            "replays": {str(width): n for (width, replayed), n in self._forwards.items() if replayed},
            "eager_rounds": sum(n for (_, replayed), n in self._forwards.items() if not replayed),
            "tree_rounds": self._tree_rounds,
            "link": self.link.counters(),
        }

    def _adopt(self, settings: Settings, width: int) -> None:
        self.coordinator.retune(settings, self._layout(width))
        self._settings, self._width = settings, width
        self._say_why_no_trees()

    def _say_why_no_trees(self) -> None:
        reason = self._worker.widths.trees.why_none
        notice = f"trees of drafts, since {reason}"
        if reason and self._settings.mode == "auto" and notice not in self.switched_off:
            self.switched_off.append(notice)

    def _layout(self, widest: int) -> Layout:
        widths = self._worker.widths
        return Layout(widths.up_to(widest), widths.is_ragged, widths.token_buckets)

    def _width_for(self, settings: Settings) -> int:
        """As if the server had started in this mode, but no wider than the buffers that it did start with."""
        widest = self._worker.widest
        return min(settings.default_width, widest) if self._has_default_width else widest

    def has_room(self, reqs: list[Any]) -> bool:
        """Requests join only through `introduce`, and grow by at most a width a round."""
        if self._rounds_with_room <= 0:
            room = self._last_wide_length - max(req.seqlen for req in reqs)
            self._rounds_with_room = room // max(self._worker.widest, self._worker.widths.trees.widest) + 1
        self._rounds_with_room -= 1
        return self._rounds_with_room >= 0

    def _open(self, req: Any) -> Request:
        is_traffic = self._traffic.includes(req)
        if (skip_reason := reason_to_go_without_drafts(req, self._settings.opt_in)) is not None:
            if is_traffic:
                self._without_drafts[skip_reason] += 1
            request = self._requests.open(req, [], 0, skip_reason, is_traffic)
            request.untracked = req.seqlen
            return request
        remaining = req.sampling_params.max_new_tokens - len(req.output_ids)
        prompt = text_of_prompt(req, self._vocab_size)
        request = self._requests.open(req, [*prompt, *req.output_ids], remaining, None, is_traffic)
        request.scope, request.sampling = (
            self.scopes.of(req),
            sampling_of(req, len(prompt), self.coordinator.is_on),
        )
        return request

    def _launch(
        self,
        prefilled: list[Request | None],
        proposal: Proposal | None,
        tokens: torch.Tensor,
        counts: torch.Tensor | None = None,
    ) -> None:
        tokens = tokens.to("cpu", non_blocking=True)
        counts = None if counts is None else counts.to("cpu", non_blocking=True)
        copied = stamp(self._device)
        stamps = copied, self._started, self._last_round_ended
        self._in_flight.append(_InFlight(prefilled, proposal, tokens, counts, *stamps))
        self._last_round_ended = None if proposal is None else copied

    def _catch_up(self, lag: int) -> None:
        while len(self._in_flight) > lag:
            done = self._in_flight.popleft()
            if self._hides_host and not lag:
                self.coordinator.remote.read_early(done.copied.query)
            done.copied.synchronize()
            tokens = done.tokens.tolist()
            if done.proposal is not None and done.counts is not None:
                counts = done.counts.tolist()
                done.result = self.coordinator.advance(done.proposal, tokens, counts, *self._time(done))
                self._count(done)
            else:
                assert done.started is not None
                self.coordinator.count_prefill(seconds_between(done.started, done.copied))
                self._requests.start(done.prefilled, tokens)

    def _count(self, done: _InFlight) -> None:
        if done.result is not None and done.delivered is not None:
            self.coordinator.count(done.result, done.delivered)

    def _time(self, done: _InFlight) -> tuple[float, float]:
        """T_T, and what the round took beyond it and its waits.

        After a prefill the host's usual share is assumed, or that round would pass for a cheaper kind.
        """
        assert done.proposal is not None and done.started is not None
        is_synchronous = done.proposal.shape.is_synchronous
        if done.last_round_ended is not None:
            host = seconds_between(done.last_round_ended, done.started) - done.proposal.waited
            if host < _PAUSE_SECONDS:
                self._host_seconds[is_synchronous] = max(host, 0.0)
        parts = seconds_between(done.started, done.copied), self._host_seconds[is_synchronous]
        # Such a round stands for plain decoding, which would have hidden the host behind the last forward.
        is_hidden = is_synchronous and done.proposal.width == 1 and self._hides_host
        return (max(parts), min(parts)) if is_hidden else (sum(parts), 0.0)

    def _recover(self) -> None:
        """No history can be trusted any more, so every open request is forgotten before anything may fail."""
        self._in_flight.clear()
        self.coordinator.close(*self._requests.by_key)
