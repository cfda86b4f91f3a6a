"""For any split of a reply into rounds, the text that SGLang's own output path sends is its decoded ids."""

import itertools
import json
import random
from array import array
from types import SimpleNamespace

import pytest
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from spectre.plugin.target.chunks import PlainChunks
from tests.doubles.output_path import attach, new_detokenizer, play_round, scheduler_output

WORDS = [
    *("你好", "，", "猫咪", "。", "睡觉", "阳光", "こんにちは", "안녕", "สวัสดี", "नमस्ते", "привет", "مرحبا"),
    *("😀", "👩‍👩‍👧", "🇯🇵", "𠮷", "café", "the", "cat", " ", " ", " ", "\n", ".", "\ufffd"),
]
END = "<end>"
PROMPT = "the cat."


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
    attach(monkeypatch, "detokenizing")


class Reply:
    def __init__(self, tokenizer, ids, widths, *, stream=True, **sampling):
        self._ids, self._widths, self._sampling = ids, iter(widths), sampling
        params = SamplingParams(max_new_tokens=len(ids), **sampling)
        params.normalize(tokenizer)
        prompt = array("q", tokenizer.encode(PROMPT))
        self.req = Req(str(id(self)), PROMPT, prompt, params, stream=stream, vocab_size=len(tokenizer))
        self.req.tokenizer = tokenizer
        self.deltas, self.counts = [], []

    def play_round(self):
        play_round(self.req, self._ids, next(self._widths))

    def plain(self):
        return Reply(self.req.tokenizer, self._ids, itertools.repeat(1), **self._sampling)

    def decoded(self):
        """The ids that plain decoding gives before it stops, decoded in one piece."""
        plain = self.plain()
        while not plain.req.finished():
            plain.play_round()
        ids = [*plain.req.origin_input_ids, *plain.req.output_ids]
        text = self.req.tokenizer.decode(ids, skip_special_tokens=True).removeprefix(PROMPT)
        stop = plain.req.finished_reason.to_json().get("matched")
        return text.partition(stop)[0] if isinstance(stop, str) else text


def serve(tokenizer, replies):
    """Runs the replies as one batch, from the scheduler's output to the detokenizer's."""
    detokenizer = new_detokenizer(tokenizer)
    while running := {reply.req.rid: reply for reply in replies if not reply.req.finished()}:
        output = scheduler_output()
        for reply in running.values():
            reply.play_round()
            output.accept(req=reply.req)
        if batch := output.to_payload(dp_rank=0, is_idle_batch=False):
            texts = detokenizer.handle_batch_token_id_out(batch).output_strs
            for rid, text in zip(batch.rids, texts, strict=True):
                running[rid].deltas.append(text)
                running[rid].counts.append(len(running[rid].req.output_ids))
    assert not detokenizer.decode_status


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


def cut_for_a_parser(reply, rng):
    """As (text, tokens so far). The HTTP process is behind, and finds some chunks joined."""
    req, last = reply.req, len(reply.deltas) - 1
    request = SimpleNamespace(rid="", sampling_params=req.sampling_params, input_ids=req.origin_input_ids)
    chunks, sent = PlainChunks(req.tokenizer, request), 0
    for index in [*(index for index in range(last) if rng.random() < 0.7), last]:
        count = reply.counts[index]
        meta = {"completion_tokens": count, "finish_reason": "any" if index == last else None}
        chunk = {"text": "".join(reply.deltas[: index + 1]), "output_ids": req.output_ids[:count]}
        for piece in chunks.cut({**chunk, "meta_info": meta}):
            yield piece["text"][sent:], len(piece["output_ids"])
            sent = len(piece["text"])


@pytest.mark.parametrize("kind", ["valid", "invalid bytes", "cut short", "stop token", "stop string"])
def test_a_parser_gets_the_chunks_of_stock_sglang_however_the_ids_are_split(tokenizer, kind, monkeypatch):
    rng = random.Random(kind)
    replies = [random_reply(tokenizer, rng, kind, stream=True) for _ in range(60)]
    serve(tokenizer, replies)
    monkeypatch.undo()
    serve(tokenizer, plains := [reply.plain() for reply in replies])
    compared = 0
    with get_context().override_server_args():
        for reply, plain in zip(replies, plains, strict=True):
            texts, counts = map(list, zip(*cut_for_a_parser(reply, rng), strict=True))
            assert "".join(texts) == "".join(reply.deltas) and counts == plain.counts
            # Stock SGLang garbles some texts that hold U+FFFD.
            if "".join(plain.deltas) == "".join(texts):
                compared += 1
                assert texts == plain.deltas
    assert compared >= 5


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
