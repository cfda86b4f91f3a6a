"""The mock server with what `spectre plan` asks of SGLang: token ids, logprobs and batches.

Its model counts upwards through the words. As a drafter it is wrong about every `wrong_every`th token.
With a `speculative_algorithm` other than SPECTRE, each of its steps gives `accepted` tokens.
"""

import json
import math
import time

from tests.doubles.mock_server import Handler, MockServer

WORDS = 300


class MockPlainServer(MockServer):
    id_limit = None  # From SGLang 1.0, a server refuses to decode ids that its model lacks.
    accepted = 2

    def __init__(
        self, name="mock", context=1024, wrong_every=4, added=("<eos>",), key=None, word="w", **info
    ):
        super().__init__(step_seconds=0, api_key=key, word=word)
        self.RequestHandlerClass = PlainHandler
        self.name, self.context, self.wrong_every = name, context, wrong_every
        self.texts = [*(f"{word}{n}" for n in range(WORDS)), *added]
        self.info = {"device": "cpu", "max_total_num_tokens": 8192, "tp_size": 1, **info}

    def counts(self, tokens):
        speculates = self.info.get("speculative_algorithm") not in (None, "SPECTRE")
        return {"spec_verify_ct": -(-(tokens - 1) // self.accepted)} if speculates else {}

    def bodies(self, path):
        return [body for sent_to, body in self.requests if sent_to == path]


class PlainHandler(Handler):
    def do_GET(self):
        server = self.server
        answers = {
            "/model_info": {"model_path": f"/models/{server.name}", "is_generation": True},
            "/server_info": server.info,
            "/v1/models": {"data": [{"id": server.name, "max_model_len": server.context}]},
        }
        if not self.is_refused():
            self.answer(answers.get(self.path, {}), 200 if self.path in answers else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.is_refused():
            return
        self.server.requests.append((self.path, body))
        limit = self.server.id_limit
        if self.path == "/detokenize" and limit and max(map(max, body["tokens"])) >= limit:
            self.answer({"message": f"an id is too large; valid range is [0, {limit})."}, 400)
        elif self.path == "/detokenize":
            texts = dict(enumerate(self.server.texts))
            decoded = ("".join(texts.get(token, "") for token in tokens) for tokens in body["tokens"])
            self.answer({"text": [text.removeprefix(" ") for text in decoded]})  # as SentencePiece does
        elif self.path == "/abort_request":
            self.answer("")
        elif body.get("stream"):
            self.send_response(200)
            self.end_headers()
            (self.decode if self.path == "/generate" else self.stream)(body)
        else:
            (self.score if self.path == "/generate" else self.reply)(body)

    def reply(self, body):
        server, text = self.server, body.get("prompt") or body["messages"][-1]["content"]
        if len(text) > 4 * server.context:
            self.answer({"message": "longer than the model's context"}, 400)
            return
        with server.lock:
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(0.01)
        with server.lock:
            server.in_flight -= 1
        prompt = [*range(100, 100 + min(len(text) // 4, 199)), 0]
        reply = [1 + step % (WORDS - 1) for step in range(body["max_tokens"])]
        more = (
            {"spec_tokens_details": server.counts(len(reply))} if body["return_spec_tokens_details"] else None
        )
        field = "token_ids" if "prompt" in body else "response_token_ids"
        self.answer({"choices": [{"prompt_token_ids": prompt, field: reply}], "sglext": more})

    def score(self, body):
        tops = [None]
        for token in body["input_ids"][body["logprob_start_len"] + 1 :]:
            is_wrong = token % self.server.wrong_every == 0
            ranked = [
                (token + is_wrong + place) % len(self.server.texts)
                for place in range(body["top_logprobs_num"])
            ]
            chance = 0.3 if is_wrong else 0.9
            tops.append([[math.log(chance * 0.1**place), guess, None] for place, guess in enumerate(ranked)])
        self.answer({"meta_info": {"input_top_logprobs": tops}})

    def decode(self, body):
        server, tokens = self.server, body["sampling_params"]["max_new_tokens"]
        steps = 0
        for count in sorted({*range(1, tokens, body["sampling_params"]["stream_interval"]), tokens}):
            counts = {"completion_tokens": count, **server.counts(count)}
            before, steps = steps, counts.get("spec_verify_ct", count - 1)
            time.sleep(server.step_seconds * (steps - before))
            for index in range(len(body["input_ids"])):
                self.event({"index": index, "meta_info": counts})
