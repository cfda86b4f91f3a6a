"""For any split of a reply into rounds, the text that SGLang's own output path sends is its decoded ids."""

import itertools
import json
import random
from array import array
from types import SimpleNamespace

import pytest
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.managers import detokenizer_manager
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler_components.output_streamer import _GenerationStreamAccumulator
from sglang.srt.plugins.hook_registry import HookType, _wrap_fn
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from spectre.host.release import VERSION
from spectre.plugin.target import detokenizing, finishing

WORDS = [
    *("你好", "，", "猫咪", "。", "睡觉", "阳光", "こんにちは", "안녕", "สวัสดี", "नमस्ते", "привет", "مرحبا"),
    *("😀", "👩‍👩‍👧", "🇯🇵", "𠮷", "café", "the", "cat", " ", " ", " ", "\n", ".", "\ufffd"),
]
END = "<end>"
PROMPT = "the cat."
if VERSION == "0.5.23":
    TEXT_MODULE, OUTPUT_OPTIONS = detokenizer_manager, {"get_cached_tokens_details": lambda req: None}
else:
    from sglang.srt.managers import incremental_detokenize as TEXT_MODULE
    from sglang.srt.managers.scheduler_components.output_streamer import OutputSink

    OUTPUT_OPTIONS = {"build_request_stats": lambda req: None, "output_sink": OutputSink.DETOKENIZER}


def byte_level():
    """Small enough that tokens end inside characters, and some span two."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["".join(random.Random(0).choices(WORDS, k=200))], trainer)
    return tokenizer


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecaf.你猫。приこ", "▁c", "at"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "c"), ("a", "t")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def tokenizer(request):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=request.param(), eos_token=END)
    tokenizer.additional_stop_token_ids = None
    return tokenizer


@pytest.fixture(autouse=True)
def _hooks(monkeypatch):
    for owner, name, hook, kind in (
        (TEXT_MODULE, "find_printable_text", detokenizing.whole_characters, HookType.AFTER),
        (_GenerationStreamAccumulator, "accept", detokenizing.hold_unsettled, HookType.AROUND),
        (Req, "_check_str_based_finish", detokenizing.search_at_last_token, HookType.BEFORE),
    ):
        monkeypatch.setattr(owner, name, _wrap_fn(getattr(owner, name), hook, kind))
    # A debugging aid of SGLang 1.0, which reads a running server's arguments
    monkeypatch.setattr(detokenizer_manager, "maybe_perturb_batch_token_id_out", id, raising=False)


class Reply:
    def __init__(self, tokenizer, ids, widths, *, stream=True, **sampling):
        self._ids, self._widths, self._sampling = ids, iter(widths), sampling
        params = SamplingParams(max_new_tokens=len(ids), **sampling)
        params.normalize(tokenizer)
        prompt = array("q", tokenizer.encode(PROMPT))
        self.req = Req(str(id(self)), PROMPT, prompt, params, stream=stream, vocab_size=len(tokenizer))
        self.req.tokenizer = tokenizer
        self.deltas = []

    def play_round(self):
        done = len(self.req.output_ids)
        run = self._ids[done : done + next(self._widths)]
        finishing.cut_runs([run], None, None, SimpleNamespace(reqs=[self.req]))
        self.req.output_ids.extend(run)
        self.req.update_finish_state(len(run))

    def decoded(self):
        """The ids that plain decoding gives before it stops, decoded in one piece."""
        plain = Reply(self.req.tokenizer, self._ids, itertools.repeat(1), **self._sampling)
        while not plain.req.finished():
            plain.play_round()
        ids = [*plain.req.origin_input_ids, *plain.req.output_ids]
        text = self.req.tokenizer.decode(ids, skip_special_tokens=True).removeprefix(PROMPT)
        stop = plain.req.finished_reason.to_json().get("matched")
        return text.partition(stop)[0] if isinstance(stop, str) else text


def serve(tokenizer, replies):
    """Runs the replies as one batch, from the scheduler's output to the detokenizer's."""
    detokenizer = object.__new__(detokenizer_manager.DetokenizerManager)
    detokenizer.tokenizer, detokenizer.vocab_size = tokenizer, len(tokenizer)
    detokenizer.decode_status, detokenizer.tool_close_token_ids = {}, ()
    if VERSION != "0.5.23":
        detokenizer.detokenize_state_table = TEXT_MODULE.DetokenizeStateTable(capacity=len(replies))
        detokenizer.decode_status = detokenizer.detokenize_state_table._states
    detokenizer.disable_tokenizer_batch_decode = detokenizer.is_tool_call_parser_gpt_oss = False
    while running := {reply.req.rid: reply for reply in replies if not reply.req.finished()}:
        output = scheduler_output()
        for reply in running.values():
            reply.play_round()
            output.accept(req=reply.req)
        if batch := output.to_payload(dp_rank=0, is_idle_batch=False):
            texts = detokenizer.handle_batch_token_id_out(batch).output_strs
            for rid, text in zip(batch.rids, texts, strict=True):
                running[rid].deltas.append(text)
    assert not detokenizer.decode_status


def scheduler_output():
    extras = ("logprob", "hidden_states", "routed_experts", "indexer_topk", "sampling_mask")
    return _GenerationStreamAccumulator(
        **{f"return_{extra}": False for extra in extras},
        spec_algorithm=SpeculativeAlgorithm.NONE,
        disaggregation_mode=DisaggregationMode.NULL,
        default_stream_interval=1,
        default_force_stream_interval=5,  # SGLang passes a whole reply on in parts too, at every 50 tokens.
        **OUTPUT_OPTIONS,
        is_request_level_customized_info_key=lambda key: False,
        current_weight_version="0",
    )


def random_reply(tokenizer, rng, kind, stream):
    words = rng.choices(WORDS, k=12)
    ids, sampling = tokenizer.encode("".join(words)), {"stream_interval": rng.choice([1, 1, 3])}
    somewhere = rng.randrange(1, len(ids))
    if kind == "invalid bytes":
        for _ in range(3):
            ids[rng.randrange(len(ids))] = rng.randrange(256)
    elif kind == "cut short":
        del ids[somewhere:]
    elif kind == "stop token":
        ids[somewhere] = tokenizer.eos_token_id
    elif kind == "stop string":
        sampling["stop"] = ["".join(words[8:10]).replace("\ufffd", "?")]
    widths = [rng.randint(1, rng.choice([1, 4, 8])) for _ in ids]
    return Reply(tokenizer, ids, widths, stream=stream, **sampling)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("kind", ["valid", "invalid bytes", "cut short", "stop token", "stop string"])
def test_the_text_is_the_decoded_ids_however_they_are_split(tokenizer, kind, stream):
    rng = random.Random(kind)
    replies = [random_reply(tokenizer, rng, kind, stream) for _ in range(100)]
    serve(tokenizer, replies)
    assert ["".join(reply.deltas) for reply in replies] == [reply.decoded() for reply in replies]


def test_rounds_that_all_end_inside_a_character_still_stream():
    bytes_only = json.loads(byte_level().to_str())
    bytes_only["model"]["merges"] = []
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(bytes_only)))
    tokenizer.additional_stop_token_ids = None
    reply = Reply(tokenizer, tokenizer.encode("睡觉，阳光"), [1, 3, 3, 3, 3, 2])
    serve(tokenizer, [reply])
    assert reply.deltas == ["", *"睡觉，阳光"]


@pytest.mark.parametrize("tokenized", [True, False])
def test_no_tokens_yet_padding_ids_and_no_tokenizer_hold_nothing_back(tokenizer, tokenized):
    reply = Reply(tokenizer, [0] * 3, [], **({"stop": ["cat"]} if tokenized else {}))
    reply.req.tokenizer = tokenizer if tokenized else None
    output = scheduler_output()
    output.accept(req=reply.req)
    reply.req.output_ids.append(len(tokenizer) + 7)
    output.accept(req=reply.req)
    assert output.completion_tokens == [0, 1]
