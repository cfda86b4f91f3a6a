"""A byte-level target, with real drafters that have a SentencePiece tokenizer and a short context."""

import contextlib

import pytest

from rigs.servers import FORKING, Sglang, assert_whole, together
from rigs.tiny_tokenizers import build_sentencepiece_model
from rigs.traffic import prompt_of
from spectre.link.vocabulary import Vocabulary
from tests.doubles.penalised import penalised_reply
from tests.doubles.raw_target import RawTarget

pytestmark = pytest.mark.server

CONTEXT = 384
# The drafter splits the target's special tokens, 1 and 2, into ten pieces or so.
SPLIT = [[1, *prompt_of(seed, 60 + 30 * seed)] for seed in range(3)]
SCRIPTS = "<|im_start|>你好，世界 مرحبا بالعالم 🙂 the rain"


@contextlib.contextmanager
def only_drafter(shared, models, folder, name, seed):
    model = build_sentencepiece_model(folder, seed=seed, context=CONTEXT)
    shared.proxy.cut()
    shared.target.await_drafters(0)
    flags = "--spectre-role=draft", f"--spectre-zmq-port={shared.mock_port}"
    try:
        with Sglang(name, model, models.logs, *flags, module=FORKING) as server:
            server.ready()
            shared.target.await_drafters(1)
            yield server
            assert server.total("bad_messages") == 0 and "has another tokenizer" in server.log
            assert_whole(server)
        shared.target.await_drafters(0)
    finally:
        shared.proxy.heal()


def acceptance(target, generate):
    """Returns what `generate` does, and the share of the tested drafts that passed meanwhile."""
    names = "accepted_tokens", "drafted_tokens"
    before, result = [*map(target.total, names)], generate()
    accepted, drafted = (target.total(name) - count for name, count in zip(names, before, strict=True))
    return result, accepted / drafted


class TestRightDrafter:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def right(shared, models, tmp_path_factory):
        with only_drafter(shared, models, tmp_path_factory.mktemp("right"), "right pieces", seed=1) as server:
            yield server

    def test_every_draft_passes_while_no_token_is_split(self, plain, target):
        target.retune(mode="serial", width=4)
        reply, share = acceptance(target, lambda: target.tokens(prompt_of(1), 80))
        assert reply == plain.tokens(prompt_of(1), 80) and share > 0.9

    @pytest.mark.parametrize("mode", ["ordinary", "parallel", "auto"])
    def test_drafts_pass_after_split_tokens(self, plain, target, mode):
        target.retune(mode=mode, width=4, lookup=0)
        with target.accepting_drafts():
            replies = together(lambda prompt: target.tokens(prompt, 40), SPLIT)
        assert replies == together(lambda prompt: plain.tokens(prompt, 40), SPLIT)

    def test_other_scripts(self, plain, target):
        target.retune(mode="ordinary", width=4)
        body = {"text": SCRIPTS, "sampling_params": {"temperature": 0, "max_new_tokens": 60}}
        with target.accepting_drafts():
            assert (
                target.post("/generate", body).json()["text"] == plain.post("/generate", body).json()["text"]
            )

    def test_a_text_that_only_its_pieces_make_too_long_is_cut(self, plain, target, right):
        target.retune(mode="ordinary", width=4)
        prompt, refused = [1, 2] * 20 + prompt_of(2, 150), right.total("refused_sequences")
        with target.accepting_drafts():
            assert target.tokens(prompt, 250) == plain.tokens(prompt, 250)
        assert right.total("refused_sequences") == refused

    def test_penalties_apply_to_drafts(self, models, target):
        target.retune(mode="serial", width=4)
        reply, share = acceptance(target, lambda: target.tokens(prompt_of(3), 100, repetition_penalty=1.9))
        assert (
            reply == penalised_reply(models.target, prompt_of(3), 100, repetition_penalty=1.9) and share > 0.9
        )

    def test_the_noise_is_shared_after_a_split(self, target):
        target.retune(mode="serial", width=2)

        def share(**more):
            return acceptance(
                target, lambda: target.tokens(SPLIT[2], 150, temperature=4, ignore_eos=True, **more)
            )[1]

        # A request with a seed keeps SGLang's own draw.
        assert share() > share(sampling_seed=1) + 0.2

    def test_drafts_are_the_drafters_own_reply_to_the_pieces(self, shared, right):
        """A wrong piece or position would only lower acceptance, which no check of replies could notice."""
        from transformers import AutoTokenizer

        own = Vocabulary.of_tokenizer(
            AutoTokenizer.from_pretrained(right.get("/model_info").json()["model_path"])
        )
        first, second = prompt_of(1, 7), prompt_of(2, 9)
        joined = [b"".join(own.tokens[token] for token in pieces) for pieces in ([3, 4, 5], [6, 7, 8])]
        prompt = [512, *first, 513, *second]
        with RawTarget(shared.mock_port, [*own.tokens, *joined]) as target:
            target.prefill(0, prompt)
            expected = right.tokens([3, 4, 5, *first, 6, 7, 8, *second], 8)
            assert target.drafts_after(0, len(prompt), [], [], 8) == expected


def test_a_wrong_drafter_changes_nothing(shared, models, plain, target, tmp_path):
    with only_drafter(shared, models, tmp_path, "wrong pieces", seed=2):
        for mode in ("serial", "ordinary"):
            target.retune(mode=mode, width=4)
            replies, share = acceptance(target, lambda: together(lambda p: target.tokens(p, 40), SPLIT))
            assert replies == together(lambda prompt: plain.tokens(prompt, 40), SPLIT) and share < 0.1
