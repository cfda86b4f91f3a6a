"""SGLang's real routes and every parser that it registers stream stock SGLang's events, for any rounds.

The tokenizer manager runs in this process, and a script stands in for the scheduler.
"""

import asyncio
import contextlib
import itertools
import json
import random
import re

import pytest
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import get_context, get_serving, publish
from sglang.srt.server_args import PortArgs
from starlette.requests import Request

from rigs.tiny_models import EOS_ID, build_tiny_model
from spectre.plugin.target import chunks
from tests.doubles.output_path import attach, new_detokenizer, play_round, scheduler_output
from tests.doubles.routes import BODIES
from tests.doubles.tool_calls import calls_to_try

CHAT = "/v1/chat/completions"
PARSERS = [
    *((name, None) for name in FunctionCallParser.ToolCallParserEnum),
    *((None, name) for name in ReasoningParser.DetectorMap),
]
TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            **{"open": "<call>", "close": "</call>", "content": "json", "repeats": True},
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}
MARKERS = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]|◁.+?▷")
UNREPEATABLE = re.compile(r'"(id|item_id|call_id|created|created_at|completed_at)": ?("[^"]*"|[\d.]+)')


class Front:
    """A server's HTTP process. Its scheduler says `script` in rounds of `widths`."""

    def __init__(self, folder, server_args):
        self.loop = asyncio.new_event_loop()
        self.manager, self.templates = (
            TokenizerManager(server_args, PortArgs.init_new(server_args)),
            TemplateManager(),
        )
        self.templates.initialize_templates(self.manager, str(folder))
        self.manager.event_loop, self.manager._dispatch_to_scheduler = self.loop, self._schedule
        self.manager.max_req_len = self.manager.max_req_input_len = 2000
        self.tokenizer, self._tasks = self.manager.tokenizer, []

    def close(self):
        # Left to the garbage collector, the context would wait for its sockets for ever.
        self.manager.recv_from_detokenizer.context.destroy(linger=0)
        self.loop.close()

    def choose(self, tool_parser, reasoning_parser):
        self.chat, self.responses = (
            kind(self.manager, self.templates) for kind in (OpenAIServingChat, OpenAIServingResponses)
        )
        for serving in (self.chat, self.responses):
            serving.tool_call_parser, serving.reasoning_parser = tool_parser, reasoning_parser

    def say(self, text):
        self.tokenizer.add_tokens(MARKERS.findall(text))
        chunks._size.cache_clear()
        self.script = [*self.tokenizer.encode(text), EOS_ID]

    def events(self, route, widths, behind=0.0, **fields):
        """`behind` is the chance that a chunk has not been read when the next one comes."""
        self._widths, self._behind, self._random = widths, behind, random.Random(0)
        lines = self.loop.run_until_complete(asyncio.wait_for(self._ask(route, BODIES[route] | fields), 20))
        return [
            UNREPEATABLE.sub(r'"\1":0', line if isinstance(line, str) else line.decode()) for line in lines
        ]

    async def _ask(self, route, body):
        raw = Request({"type": "http", "headers": [], "path": route, "method": "POST"}, asyncio.Event().wait)
        if route == CHAT:
            reply = await self.chat.handle_request(ChatCompletionRequest(**body), raw)
        elif route == "/v1/messages":
            reply = await AnthropicServing(self.chat).handle_messages(AnthropicMessagesRequest(**body), raw)
        else:
            reply = await self.responses.create_responses(ResponsesRequest(**body), raw)
        assert not hasattr(reply, "body"), reply.body
        return [line async for line in getattr(reply, "body_iterator", reply)]

    def _schedule(self, sent):
        if hasattr(sent, "sampling_params"):
            self._tasks.append(self.loop.create_task(self._play(sent)))
        (done := self.loop.create_future()).set_result(None)
        return done

    async def _play(self, sent):
        req = Req(sent.rid, "", sent.input_ids, sent.sampling_params, sent.return_logprob, stream=sent.stream)
        req.tokenizer, state = self.tokenizer, self.manager.rid_to_state[sent.rid]
        detokenizer, widths = new_detokenizer(self.tokenizer), itertools.cycle(self._widths)
        while not req.finished():
            play_round(req, self.script, next(widths))
            if req.return_logprob:
                req.logprob.output_token_logprobs_idx = list(req.output_ids)
                req.logprob.output_token_logprobs_val = [-float(n) for n in range(len(req.output_ids))]
            (output := scheduler_output(req.return_logprob)).accept(req=req)
            if batch := output.to_payload(dp_rank=0, is_idle_batch=False):
                await self.manager._handle_batch_output(detokenizer.handle_batch_token_id_out(batch))
            if self._random.random() >= self._behind:
                for _ in range(100):
                    if not state.out_list:
                        break
                    await asyncio.sleep(0)


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = build_tiny_model(tmp_path_factory.mktemp("model"), seed=1, vocab_padding=1024)
    paths = dict.fromkeys(("model_path", "tokenizer_path"), str(folder))
    with get_context().override_server_args(**paths, device="cpu", served_model_name="any") as server_args:
        publish(server_args, role="tokenizer")
        with contextlib.closing(Front(folder, server_args)) as front:
            yield front


def script_for(tokenizer, tool_parser, reasoning_parser):
    text = "Do not sail yet.\n"
    if reasoning_parser:
        detector = ReasoningParser(reasoning_parser, force_reasoning=True, tokenizer=tokenizer).detector
        start = detector.think_start_token + getattr(detector, "think_start_self_label", "")
        text = f"{start}Tides turn.\n{detector.think_end_token}\n{text}"
    if tool_parser:
        tools = ChatCompletionRequest(**BODIES[CHAT]).tools

        def is_understood(call):
            _, calls = FunctionCallParser(tools, tool_parser, tokenizer=tokenizer).parse_non_stream(call)
            return [(call.name, json.loads(call.parameters)) for call in calls] == [
                ("tide", {"port": "Leith"})
            ]

        detector = FunctionCallParser(tools, tool_parser, tokenizer=tokenizer).detector
        text += next(filter(is_understood, calls_to_try(detector)), None) or pytest.fail("add its format")
    return text


@pytest.mark.parametrize(("tool_parser", "reasoning_parser"), PARSERS)
def test_every_parser_on_every_route(front, monkeypatch, tool_parser, reasoning_parser):
    if tool_parser == "ergo":
        pytest.skip("it reads token ids, and needs its own model's tokenizer")
    monkeypatch.setattr(front.templates, "_force_reasoning", reasoning_parser == "k2_horizon")
    if "response_template" in (tool_parser, reasoning_parser):
        monkeypatch.setattr(front.tokenizer, "response_template", TEMPLATE, raising=False)
    front.choose(tool_parser, reasoning_parser)
    front.say(script_for(front.tokenizer, tool_parser, reasoning_parser))
    expected = {route: front.events(route, [1]) for route in BODIES}
    attach(monkeypatch, "detokenizing", "chunks")
    rng = random.Random(f"{tool_parser}{reasoning_parser}")
    for route, events in expected.items():
        assert len(events) > 3
        assert front.events(route, [rng.randint(1, 8) for _ in range(20)], behind=0.2) == events


@pytest.mark.parametrize("is_incremental", [False, True], ids=["whole", "incremental"])
@pytest.mark.parametrize("interval", [1, 3])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"logprobs": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}),
        (CHAT, {"stop": ["sail on", "Soon"], "return_output_ids_in_sglext": True}),
        (CHAT, {"max_tokens": 41}),
        ("/v1/messages", {}),
        ("/v1/responses", {}),
    ],
)
def test_every_width_and_way_to_stream(front, monkeypatch, route, fields, interval, is_incremental):
    front.choose("qwen", "qwen3")
    front.say(script_for(front.tokenizer, "qwen", "qwen3").replace("yet", "yet 🌊 你好") + " Soon.")
    monkeypatch.setattr(front.manager, "incremental_streaming_output", is_incremental)
    monkeypatch.setattr(front.manager, "preferred_sampling_params", {"stream_interval": interval})
    with get_serving().override(incremental_streaming_output=is_incremental):
        expected = front.events(route, [1], **fields)
        attach(monkeypatch, "detokenizing", "chunks")
        for width in (2, 5, 8, 200):
            assert front.events(route, [width], behind=0.2, **fields) == expected


def contents(events, index=0):
    choices = (choice for e in events if e.startswith("data: {") for choice in json.loads(e[6:])["choices"])
    return [c["delta"]["content"] for c in choices if c["index"] == index and c["delta"].get("content")]


def test_each_of_several_choices_keeps_the_text_before_its_call(front, monkeypatch):
    front.choose("qwen", None)
    front.say(script_for(front.tokenizer, "qwen", None))
    assert "".join(contents(front.events(CHAT, [8], n=2))) != "Do not sail yet.\n"
    attach(monkeypatch, "detokenizing", "chunks")
    events = front.events(CHAT, [8], n=2)
    assert ["".join(contents(events, index)) for index in (0, 1)] == ["Do not sail yet.\n"] * 2


@pytest.mark.parametrize(
    ("parsers", "route", "fields"),
    [
        ((None, None), CHAT, {}),
        (("qwen", None), CHAT, {"tools": None}),
        (("qwen", "qwen3"), CHAT, {"tool_choice": "none", "separate_reasoning": False}),
        (("qwen", None), "/v1/responses", {"tools": []}),
    ],
)
def test_a_stream_with_no_parser_at_work_keeps_its_whole_runs(front, monkeypatch, parsers, route, fields):
    front.choose(*parsers)
    front.say("Do not sail yet.")
    attach(monkeypatch, "detokenizing", "chunks")
    assert "Do not sail yet." in next(e for e in front.events(route, [200], **fields) if "Do" in e)
