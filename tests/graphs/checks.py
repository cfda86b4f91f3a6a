"""The main job with every forward from a graph. Cards and the CPU's recorded graphs share these checks."""

import time
from collections import Counter

import torch

from rigs.servers import assert_whole, together
from rigs.traffic import prompt_of, stream


class Judge:
    """Transformers in float32 on the CPU. A token may fall `slack` short of the likeliest one's logit."""

    def __init__(self, folder, slack, is_triton=False):
        import transformers

        torch.set_num_threads(1)  # A second would spin while the servers need its core.
        (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
        self.model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
        self._slack = slack
        self._window = is_triton and getattr(self.model.config.get_text_config(), "sliding_window", None)

    @torch.inference_mode()
    def check(self, prompt, tokens, prefilled=None):
        """`prefilled` says where decode steps began, if not after the prompt."""
        masks = self._masks(len(prompt + tokens), prefilled or len(prompt)) if self._window else None
        logits = self.model(torch.tensor([prompt + tokens]), attention_mask=masks).logits[
            0, len(prompt) - 1 : -1
        ]
        shortfalls = logits.amax(dim=1) - logits[range(len(tokens)), tokens]
        assert shortfalls.max() <= self._slack, f"wrong tokens: {tokens}"

    def _masks(self, length, prefilled):
        """In a decode step, SGLang's Triton backend sees one token fewer than the model's window."""
        positions = torch.arange(length)[:, None]
        behind, windows = positions - positions.T, self._window - (positions >= prefilled).int()
        hidden = {"full_attention": behind < 0, "sliding_attention": (behind < 0) | (behind >= windows)}
        return {kind: torch.where(mask, -torch.inf, 0)[None, None] for kind, mask in hidden.items()}


# Each is greedy in effect, but takes another way through a round.
_KINDS = (
    ({}, {}),
    ({}, {"temperature": 1.0, "top_k": 1}),
    ({"return_logprob": True, "top_logprobs_num": 2}, {}),
    ({}, {}),
    ({}, {"custom_params": {"spectre": False}}),
)


def stream_mixed_traffic(target, judge, streams, tokens, seed=0):
    """Requests of many lengths and kinds join and leave, so batches are padded and graphs alternate."""

    def run(index):
        time.sleep(0.02 * index)
        prompt, count = prompt_of(seed + index, 3 + 7 * index % 40), tokens + 5 * index % tokens
        request, sampling = _KINDS[index % len(_KINDS)]
        chunks = stream(target, prompt, count, request, ignore_eos=True, **sampling)
        first, began = next(chunks), time.monotonic()
        *_, last = first, *chunks
        spans.append((began, time.monotonic()))
        assert len(last["output_ids"]) == count
        return prompt, last["output_ids"]

    spans = []
    for prompt, output in together(run, range(streams)):
        judge.check(prompt, output)
    at_once = max(sum(began <= moment <= ended for began, ended in spans) for moment, _ in spans)
    assert at_once >= min(16, streams // 2), "too few requests overlapped to make a batch"


def serve_from_graphs(target, drafter, judge, *, streams, tokens, **settings):
    """Returns the target's replays by width."""
    target.retune(**settings)
    target.await_drafters(1)
    before, steps, accepted = target.status(), drafter.total("steps"), target.accepted_from_drafters()
    for count in (1, streams):
        stream_mixed_traffic(target, judge, count, tokens)
    after = target.status()
    assert after["eager_rounds"] == after["totals"]["internal_errors"] == drafter.total("eager_steps") == 0
    assert drafter.total("steps") > steps
    assert target.accepted_from_drafters() > accepted
    assert_whole(drafter)
    return {
        int(width): count for width, count in (Counter(after["replays"]) - Counter(before["replays"])).items()
    }
