"""What is measured on the CPU pair, the most important first.

Every case is sized for six or more paired trials, and the whole set for half an hour on two cores. The
order also spares restarts: the small target comes first, and other drafters last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from benchmarks import texts
from benchmarks.experiment import Inputs
from benchmarks.meters import SeenBefore, Sustained
from benchmarks.variants import AUTO, CHECKOUT, PLAIN, Variant
from spectre.bench.client import Load
from spectre.bench.compare import Row
from spectre.bench.data import Request, Workload
from spectre.bench.data.workload import user_message
from spectre.bench.meter import Cell, Meter
from spectre.bench.report import Column, figure, milliseconds
from spectre.bench.sweep import PairedRun
from spectre.bench.systems import DEFAULT_WIDTH

NEW, CACHED, SUSTAINED = Meter("flush"), Meter("prime"), Sustained("prime")
DOCUMENT_CHARS = 4000
LOCAL_QPS = 1


@dataclass(frozen=True)
class Case:
    systems: Sequence[Variant]  # The first is the baseline.
    workload: Workload
    meter: Meter
    trials: int = 6
    load: Load = field(default_factory=Load)

    def runs(self, trials: int | None) -> list[PairedRun]:
        """As many passes over the prompts as give that many trials. Fewer trials leave prompts out."""
        users, trials = self.load.concurrency, trials or self.trials
        workload = replace(self.workload, requests=self.workload.requests[: trials * users])
        repeats = range(-(-trials * users // len(workload.requests)))
        return [[Cell(system, workload, self.load, repeat) for system in self.systems] for repeat in repeats]


@dataclass(frozen=True)
class Experiment:
    name: str
    cases: Callable[[Inputs], list[Case]]
    columns: Sequence[Column] = ()  # that its table adds
    drafts_for_itself: bool = False  # The small model is the target too.


def _self_draft(inputs: Inputs) -> list[Case]:
    prompts = inputs.workload("sharegpt", 16, 32)
    return [Case([PLAIN, AUTO], prompts, NEW, trials, Load(users)) for users, trials in ((4, 12), (16, 9))]


def _gain(inputs: Inputs) -> list[Case]:
    systems = [PLAIN, AUTO, *[CHECKOUT] * bool(inputs.args.checkout)]
    # These servers have only just started, so `auto` gets longer to learn their costs.
    first = replace(NEW, warmup_tokens=96)
    return [
        Case(systems, inputs.workload("gsm8k", 9, 48), first, 9),
        Case(systems, inputs.workload("sharegpt", 12, 32), NEW, 12, Load(temperature=1.0)),
        Case(systems, inputs.workload("gsm8k", 8, 40), SUSTAINED, 8, Load(4)),
    ]


def _llama_cpp(inputs: Inputs) -> list[Case]:
    """Its threads wait for each other, so it is at its best only on an idle machine."""
    if not inputs.args.llama_server:
        return []
    return [Case([Variant("llama-draft-all"), AUTO], inputs.workload("gsm8k", 9, 48), NEW, 9)]


def _later_questions(inputs: Inputs) -> list[Case]:
    document = " ".join(inputs.documents(1, DOCUMENT_CHARS)[0])
    prompts = [f"{document}\n\n{question}" for question in texts.QUESTIONS]
    return [Case([PLAIN, AUTO], _workload("document", prompts, inputs.token_count(24)), SeenBefore("keep"))]


def _copying(inputs: Inputs) -> list[Case]:
    prompts = [f"{paragraph}\n\n{texts.EDIT}" for paragraph in texts.PARAGRAPHS]
    return [Case([PLAIN, AUTO], _workload("edit", prompts, inputs.token_count(32)), CACHED)]


def _shared_drafter(inputs: Inputs) -> list[Case]:
    shared = replace(AUTO, local_qps=LOCAL_QPS)
    systems = [replace(PLAIN, local_qps=LOCAL_QPS), AUTO, shared, replace(shared, take_turns=True)]
    return [Case(systems, inputs.workload("gsm8k", 3, 24), CACHED)]


def _modes(inputs: Inputs) -> list[Case]:
    systems = [PLAIN, *map(Variant, ("serial", "parallel", "ordinary"))]
    return [Case(systems, inputs.workload("gsm8k", 3, 32), CACHED)]


def _other_tokenizer(inputs: Inputs) -> list[Case]:
    system = replace(AUTO, drafter=inputs.args.other_draft, has_lookup=False)
    return [Case([PLAIN, system], inputs.workload("gsm8k", 8, 40), replace(NEW, warmup_tokens=64), 8)]


def _bad_drafters(inputs: Inputs) -> list[Case]:
    prompts = inputs.workload("gsm8k", 1, 12)
    faulty = replace(AUTO, slowdown=10), replace(AUTO, drafter="wrong")
    return [Case([PLAIN, system], prompts, CACHED) for system in faulty]


def _workload(name: str, prompts: Sequence[str], tokens: int) -> Workload:
    return Workload(
        name, [Request(str(n), user_message(text), tokens) for n, text in enumerate(prompts)], {}, 0
    )


def _prompt_tokens(row: Row) -> str:
    answered = sum(row.values("requests")) - sum(row.values("failed"))
    return f"{sum(row.values('prompt_tokens')) / answered:,.0f}"


def _threshold(row: Row) -> str | None:
    """The paper's r*, from the run's own accepted length and step times."""
    names = ("valid_draft_length", "live_draft_step_seconds", "live_verify_seconds")
    length, draft, verify = map(row.mean, names)
    if row["system"] != "ordinary" or not (length and draft and verify) or length <= 1:
        return None
    repair = (DEFAULT_WIDTH - 1) * draft
    return f"{length * repair / ((verify + repair) * (length - 1)):.2f}"


_LOCAL: list[Column] = [
    ("Local requests", lambda row: int(sum(row.values("native_requests")))),
    ("Their first token, ms p50 / p99", milliseconds("native_ttft")),
    ("Their ms a token, p50 / p99", milliseconds("native_tpot")),
]
EXPERIMENTS = [
    Experiment("self_draft", _self_draft, drafts_for_itself=True),
    Experiment("gain", _gain),
    Experiment("llama_cpp", _llama_cpp),
    Experiment("later_questions", _later_questions, [("Prompt tokens", _prompt_tokens)]),
    Experiment("copying", _copying),
    Experiment("shared_drafter", _shared_drafter, _LOCAL),
    Experiment("modes", _modes, [("r", figure("rollback_ratio")), ("r\\*", _threshold)]),
    Experiment("bad_drafters", _bad_drafters),
    Experiment("other_tokenizer", _other_tokenizer),
]
