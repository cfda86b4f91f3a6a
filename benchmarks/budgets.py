"""What a drafter loses in acceptance when it sees only a budget of a long prompt's tokens.

The target answers each prompt greedily, and the drafter is teacher-forced on that reply, in Transformers.
The result holds no text. Replies and scores are kept in --cache, so a second run computes only what is new.
"""

import argparse
import hashlib
import json
import random
import re
import sysconfig
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, takewhile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from benchmarks.experiment import ARTICLE_CHARS, PASSAGE_CHARS, Inputs
from benchmarks.long_prompts import generated_mrcr
from benchmarks.runner import RESULTS_FOLDER
from spectre import _lookup
from spectre.bench import data
from spectre.bench.data.workload import Messages, user_message
from spectre.bench.prompt_limit import prompt_limit
from spectre.bench.report import Grid, markdown
from spectre.launch import DEFAULT_DRAFT, DEFAULT_TARGET
from spectre.policy.context import NO_BUDGET, cut_of
from spectre.sim.script import TOP

NAME, FORMAT_VERSION = "budgets", 1
CHUNK = 1024  # Tokens in one forward, which bounds its memory.
DRAFTS = 5  # that the target checks in a forward, only to answer sooner
CONFIDENCE = 0.6  # A draft that is stated at p passes at about p ** CONFIDENCE.
QUOTED = 4  # A match of so many tokens shows which passage a reply draws on.
NEEDLE_TOKENS = 210  # One exchange of the generated chat has about so many.
ABOUT_PROSE = (
    "Condense the material above into about a page.",
    "Using the material above, explain in detail the passage that begins: {start}",
)
ABOUT_CODE = ("Write the lines that come next in this code.", "Write unit tests for the code above.")

Spans = tuple[tuple[int, int | None], ...]  # of a text, that a drafter sees


class Prompt(NamedTuple):
    dataset: str
    kind: str
    tokens: list[int]
    reply: list[int] | None = None  # if it is not the target's


@cache
def _load(name: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").requires_grad_(False)


def _shared(one: list[int], other: list[int]) -> int:
    return len(list(takewhile(bool, map(int.__eq__, one, other))))


class Model:
    """It keeps the KV of its last text, so that questions on one document share a prefill."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self._kv: Any = None
        self._held: list[int] = []

    def logits(self, tokens: list[int], count: int = 1) -> Any:
        """For the token after each of the last `count`."""
        import torch

        last = len(tokens) - count
        if shared := _shared(self._held, tokens[:last]):
            self._kv.crop(shared - len(self._held))
        else:
            self._kv = None
        starts = [*range(shared, last - CHUNK, CHUNK)]
        starts.append(starts[-1] + CHUNK if starts else shared)
        for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
            ids = torch.tensor([tokens[start:stop]])
            output = _load(self._name)(ids, past_key_values=self._kv, use_cache=True, logits_to_keep=count)
            self._kv = output.past_key_values
        self._held = tokens
        return output.logits[0].float()

    def answer(self, prompt: list[int], count: int, end: int, drafter: "Model") -> list[int]:
        def generate() -> list[int]:
            reply: list[int] = []
            while len(reply) < count and end not in reply:
                drafts: list[int] = []
                for _ in range(DRAFTS):
                    drafts.append(int(drafter.logits(prompt[-CHUNK // 2 :] + reply + drafts).argmax()))
                own = self.logits(prompt + reply + drafts, DRAFTS + 1).argmax(-1).tolist()
                reply += own[: _shared(own, drafts) + 1]
            return reply[: min(count, reply.index(end) + 1 if end in reply else count)]

        return self._cached(("answer", prompt, count), generate)

    def score(self, context: list[int], tokens: list[int]) -> list[list[int]]:
        """For each token: its rank, then the top chances in thousandths."""

        def rank() -> list[list[int]]:
            top = self.logits(context + tokens[:-1], len(tokens)).softmax(-1).topk(TOP)
            steps = zip(tokens, top.indices.tolist(), (1000 * top.values).round().int().tolist(), strict=True)
            return [[[*guesses, token].index(token), *chances] for token, guesses, chances in steps]

        return self._cached(("score", context, tokens), rank)

    def _cached(self, key: object, compute: Callable[[], Any]) -> Any:
        file = self._folder / f"{hashlib.sha256(repr((self._name, key)).encode()).hexdigest()}.json"
        if not file.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(compute()))
        return json.loads(file.read_text())


def _articles(args: argparse.Namespace) -> list[str]:
    """Spec-Bench's, in the seed's order. If they are too few, short sections of Python's manual follow."""
    rows = data.load("spec-bench", args.spec_bench, count=10_000).requests
    asked = [row.messages[-1]["content"].removeprefix("Summarize:") for row in rows]
    # An article may end with a question, which a model would answer in place of ours.
    articles = [text.rpartition("\n")[0] or text for text in asked if len(text) > ARTICLE_CHARS]
    sections = sorted({text for text in topics.values() if ARTICLE_CHARS < len(text) < 2 * ARTICLE_CHARS})
    draws = random.Random(args.seed)
    return [" ".join(text.split()) for pool in (articles, sections) for text in draws.sample(pool, len(pool))]


class _LongChat(Inputs):
    def documents(self, count: int, chars: int) -> list[list[str]]:
        pairs = max(1, (self.args.shortest + self.args.longest) // (4 * NEEDLE_TOKENS))
        passages = [part for text in _articles(self.args) for part in textwrap.wrap(text, PASSAGE_CHARS)[:-1]]
        return [passages[: 2 * pairs]]


def right_answer(chat: Messages) -> str:
    """To MRCR's question. A small target cannot find it, and writes only the tag."""
    ((tag, number, topic),) = re.findall(r"Prepend (\w+) to the (\d).* about (\w+)\.", chat[-1]["content"])
    asks = [place for place, turn in enumerate(chat) if turn["content"] == f"write an article about {topic}"]
    return tag + chat[asks[int(number) - 1] + 1]["content"]


def prompts(args: argparse.Namespace, tokenizer: Any) -> Iterator[Prompt]:
    """All are drawn by the seed."""
    draws = random.Random(args.seed)

    def encode(messages: Messages) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def about(kind: str, text: str, questions: Sequence[str]) -> Iterator[Prompt]:
        for question in questions:
            yield Prompt("documents", kind, encode(user_message(f"{text}\n\n---\n{question}")))

    def shortened(text: str) -> str:
        length = draws.randint(args.shortest, args.longest - args.longest // 32)
        return tokenizer.decode(tokenizer.encode(text, verbose=False)[:length]).rpartition(" ")[0]

    chats = generated_mrcr(_LongChat(args)).requests
    for chat in draws.sample(chats, min(args.needles, len(chats))):
        reply = tokenizer.encode(right_answer(chat.messages), add_special_tokens=False)[: args.tokens]
        yield Prompt("mrcr", "mrcr, generated", encode(chat.messages), reply)
    fit = prompt_limit(args.target, args.longest + args.tokens)
    rows = data.load(
        "longbench", args.longbench, count=4 * args.rows, seed=args.seed, max_tokens=args.tokens, fit=fit
    )
    long = [tokens for row in rows.requests if len(tokens := encode(row.messages)) >= args.shortest]
    for tokens in sorted(long[: args.rows]):
        yield Prompt("documents", "longbench", tokens)
    articles, chars = _articles(args), 5 * args.longest  # Prose has under five characters a token.
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    modules = [module for module in modules if module.stat().st_size > chars]
    for number in range(args.documents):
        if number % 2:
            text = shortened(draws.choice(modules).read_text(encoding="utf-8"))
            yield from about("code, generated", text, ABOUT_CODE)
        else:
            chosen = articles[: chars // (2 * ARTICLE_CHARS) + 1]
            text = shortened("\n\n".join(draws.sample(chosen, len(chosen))))
            start = " ".join(draws.choice(text.split("\n\n")).split()[:12])
            yield from about("prose, generated", text, [ask.format(start=start) for ask in ABOUT_PROSE])


class Copy(NamedTuple):
    """What lookup knows before a token of the reply."""

    is_right: bool
    chance: float
    source: int
    length: int


def copies(prompt: list[int], reply: list[int], matcher: _lookup.Matcher) -> Iterator[Copy]:
    tokens = list(prompt)
    text = _lookup.Text(tokens, NO_BUDGET)
    for token in reply:
        matcher.scan([text], 1, len(tokens))
        ((_, drafts, gains),) = matcher.draft([text], 1, 0.0) or [(0, [], [0.0, 0.0])]
        yield Copy(drafts == [token], gains[1], *text.match)
        tokens.append(token)


def ends(budget: int, prompt: int, found: Sequence[Copy]) -> Iterator[Spans]:
    """The view before each token of the reply, as a target cuts it."""
    for length in range(prompt, prompt + len(found)):
        head, skip = cut_of(prompt, length, 1.0, budget)
        yield ((0, head), (head + skip, None)) if skip else ((0, None),)


def passages(budget: int, prompt: int, found: Sequence[Copy]) -> Iterator[Spans]:
    """The same, but a passage that the reply has begun to quote takes the place of the tail's start."""
    quoted, size = None, budget // 4
    for spans, copy in zip(ends(budget, prompt, found), found, strict=True):
        tail = spans[-1][0] + size
        is_seen = copy.source >= tail - size * (not quoted) or (quoted and copy.source in range(*quoted))
        if spans[1:] and copy.length >= QUOTED and not is_seen:
            quoted = (start := max(copy.source - size // 4, 0), start + size)
        yield (spans[0], quoted, (tail, None)) if quoted else spans


def with_copy(step: list[int], copy: Copy) -> list[int]:
    """The step, as if lookup's guess were the drafter's first wherever it is the likelier."""
    rank, *chances = step
    if (stated := copy.chance ** (1 / CONFIDENCE)) <= chances[0] / 1000:
        return step
    others = [round((1 - stated) * chance) for chance in chances[:-1]]
    return [0 if copy.is_right else min(rank + 1, TOP), round(1000 * stated), *others]


def replay(drafter: Model, text: list[int], at: int, views: Iterable[Spans]) -> tuple[list[list[int]], int]:
    """The steps of the reply that begins `at` there, and how often its view had to be prefilled again."""
    steps: list[list[int]] = []
    runs = [(spans, len(list(run))) for spans, run in groupby(views)]
    for spans, count in runs:
        context = [token for start, stop in spans for token in text[:at][start:stop]]
        steps, at = steps + drafter.score(context, text[at : at + count]), at + count
    return steps, len(runs) - 1


def measure(args: argparse.Namespace, chosen: Iterable[Prompt], end: int) -> None:
    """Saves the result after each prompt."""
    cuts = {"whole": partial(ends, NO_BUDGET), **{str(b): partial(ends, b) for b in args.budgets}}
    variants = {f"{budget} with passages": partial(passages, budget) for budget in args.passages}
    target, matcher = Model(args.target, args.cache), _lookup.Matcher()
    drafters: dict[str, Model] = defaultdict(lambda: Model(args.draft, args.cache))
    traces: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    document: dict[str, Any] = {"format_version": FORMAT_VERSION, "target": args.target, "draft": args.draft}
    document |= {"seed": args.seed, "rows": [], "traces": traces}
    for dataset, kind, prompt, given in chosen:
        reply = given or target.answer(prompt, args.tokens, end, drafters["answer"])
        found, views = list(copies(prompt, reply, matcher)), {}
        for name, cut in (cuts | variants).items():
            steps, prefills = replay(drafters[name], prompt + reply, len(prompt), cut(len(prompt), found))
            both = list(map(with_copy, steps, found))
            alone, with_lookup = (sum(step[0] == 0 for step in each) for each in (steps, both))
            views[name] = {"alone": alone, "with_lookup": with_lookup, "prefills": prefills}
            if name in cuts:
                traces[dataset][name].append(steps)
                traces[f"{dataset} with lookup"][name].append(both)
        row = {"dataset": dataset, "kind": kind, "prompt": len(prompt), "reply": len(reply), "views": views}
        document["rows"].append(row)
        args.output.write_text(json.dumps(document, separators=(",", ":")) + "\n")
        print(f"{kind}: {len(prompt):,} tokens, and {len(reply)} in reply", flush=True)


def tables(path: Path) -> str:
    """A cell is the share of tokens that the drafter guessed, and then the share with lookup's help."""
    document = json.loads(path.read_text())
    kinds = defaultdict(list)
    for row in document["rows"]:
        kinds[row["kind"]].append(row)
    names, lines = list(document["rows"][0]["views"]), []
    for kind, rows in (*kinds.items(), ("all", document["rows"])):
        tokens, prompt = (sum(row[part] for row in rows) for part in ("reply", "prompt"))
        lines.append(line := [kind, str(len(rows)), f"{prompt // len(rows):,}", f"{tokens:,}"])
        for name in names:
            passed = (sum(row["views"][name][by] for row in rows) for by in ("alone", "with_lookup"))
            line.append(" / ".join(f"{count / tokens:.2f}" for count in passed))
    again = (f"{name}, {sum(row['views'][name]['prefills'] for row in rows)}" for name in names[1:])
    grid = Grid("", ["Prompts", "Replies", "Mean prompt", "Tokens", *map(str.capitalize, names)], lines)
    return f"{markdown(grid)}\n\nViews that were prefilled again during a reply: {'; '.join(again)}."


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--longbench", type=Path, help="its data.zip, or one task's file")
    parser.add_argument("--spec-bench", type=Path, required=True, help="its question.jsonl")
    parser.add_argument("--rows", type=int, default=4, help="of LongBench")
    parser.add_argument("--documents", type=int, default=3, help="of prose or code, with two questions each")
    parser.add_argument("--needles", type=int, default=4, help="requests of MRCR's task, on one chat")
    parser.add_argument("--shortest", type=int, default=4000, help="tokens of a prompt")
    parser.add_argument("--longest", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=96, help="of a reply, at most")
    parser.add_argument("--budgets", type=int, nargs="+", default=[256, 512, 1024, 2048])
    parser.add_argument("--passages", type=int, nargs="*", default=[1024], help="budgets to try them in")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "spectre" / NAME)
    parser.add_argument("--output", type=Path, default=RESULTS_FOLDER / f"{NAME}.json")
    parser.set_defaults(scale_prompts=1, scale_tokens=1)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    from transformers import AutoTokenizer

    args = parse(argv)
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    measure(args, list(prompts(args, tokenizer)), tokenizer.eos_token_id)
    print(tables(args.output))


if __name__ == "__main__":
    main()
