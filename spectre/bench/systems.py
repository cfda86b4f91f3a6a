"""The systems that can be compared, and the servers each needs."""

from dataclasses import dataclass, replace

from spectre.bench.endpoint import BenchError
from spectre.launch import machine, passthrough
from spectre.launch.machine import Placement
from spectre.launch.servers import ServerSpec, sglang_spec
from spectre.settings import MODES, Settings

LLAMA_KINDS = ("llama", "llama-draft", "llama-all", "llama-draft-all")
KINDS = ("plain", *MODES, "lookup", "plain-all", "plain-twin", "standalone", "eagle3", *LLAMA_KINDS)
DEFAULT_WIDTH = 4
AUTO_WIDTH = Settings("target").default_width
LLAMA_CONTEXT_TOKENS = 8192


@dataclass(frozen=True)
class System:
    """A kind ending in `-all` also gets the devices that a drafter would use.

    `lookup` is a target with no drafter, which drafts from each request's own text.
    `plain-twin` is a second plain server, so its ratio to the first shows the measurement's own error.
    """

    kind: str
    chosen_width: int | None = None
    local_qps: float = 0.0  # the requests a second of its drafter's own users

    @classmethod
    def parse(cls, text: str) -> "System":
        kind, colon, width = text.partition(":")
        if kind not in KINDS:
            raise BenchError(f"unknown system {kind!r}; choose from {', '.join(KINDS)}")
        if colon and not (cls(kind).speculates and width.isdigit() and int(width) >= 2):
            raise BenchError(f"{text!r}: only a system that speculates takes a width, and it is at least 2")
        return cls(kind, int(width) if colon else None)

    @property
    def is_spectre(self) -> bool:
        return self.kind in MODES

    @property
    def speculates(self) -> bool:
        return self.kind.removesuffix("-all") not in ("plain", "plain-twin", "llama")

    @property
    def width(self) -> int:
        return self.chosen_width or (AUTO_WIDTH if self.kind in ("auto", "lookup") else DEFAULT_WIDTH)

    @property
    def variant(self) -> str:
        """As results store it."""
        return f"native {self.local_qps:g} QPS" if self.local_qps else ""

    @property
    def label(self) -> str:
        return label_of(str(self), self.variant)

    def __str__(self) -> str:
        return f"{self.kind}:{self.chosen_width}" if self.chosen_width else self.kind


def label_of(system: str, variant: str) -> str:
    return ", ".join(filter(None, (system, variant.replace("native", "local"))))


@dataclass(frozen=True)
class Setup:
    """The models and limits that every launched system shares."""

    target: str
    draft: str
    gpus: tuple[str, ...]
    cores: tuple[int, ...]
    max_running_requests: int
    port: int = 31000
    target_flags: tuple[str, ...] = ()
    draft_flags: tuple[str, ...] = ()
    spectre_flags: tuple[str, ...] = ()
    eagle3_model: str | None = None
    llama_server: str | None = None
    llama_target: str | None = None
    llama_draft: str | None = None
    llama_flags: tuple[str, ...] = ()

    def placements(self) -> tuple[Placement, Placement]:
        return machine.place_pair(self.gpus, self.cores, passthrough.rank_count(self.target_flags))

    def servers(self, system: System) -> tuple[ServerSpec, ...]:
        """The server that takes the requests, then its drafter if it has one."""
        target_place, draft_place = self.placements()
        if system.is_spectre:
            link = ["--spectre-zmq-port", str(self.port + 9)]
            flags, ports = ["--spectre-role", "draft", *link, *self.draft_flags], (self.port + 9,)
            drafter = sglang_spec("drafter", self.draft, self.port + 1, draft_place, flags, other_ports=ports)
            return self._target(system, target_place, link), drafter
        if system.kind == "lookup":
            return (self._target(system, target_place, ["--spectre-drafters", "none"]),)
        if system.kind.endswith("-all"):
            gpus = tuple(dict.fromkeys(target_place.gpus + draft_place.gpus))
            target_place = replace(target_place, gpus=gpus, cores=() if gpus else self.cores)
        if system.kind in LLAMA_KINDS:
            return (self._llama_server(system, target_place),)
        flags = self._stock_flags(system, target_place)
        port = self.port + (2 if system.kind == "plain" else 4)
        return (sglang_spec(system.kind, self.target, port, target_place, flags),)

    def _common_flags(self) -> list[str]:
        # Left unset, SGLang's own speculation caps itself at 48 running requests.
        return ["--max-running-requests", str(self.max_running_requests), *self.target_flags]

    def _stock_flags(self, system: System, place: Placement) -> list[str]:
        flags = self._common_flags()
        if len(place.gpus) > place.ranks:
            if place.ranks > 1:
                raise BenchError(f"{system} cannot add one GPU to a target of {place.ranks} ranks")
            flags += ["--dp-size", str(len(place.gpus))]
        if not system.speculates:
            return flags
        draft = self.eagle3_model if system.kind == "eagle3" else self.draft
        if not place.gpus:
            raise BenchError(f"SGLang's {system.kind} speculation needs a GPU")
        if draft is None:
            raise BenchError("eagle3 needs --eagle3-model")
        return [
            *("--speculative-algorithm", system.kind.upper(), "--speculative-draft-model-path", draft),
            *("--speculative-num-steps", str(system.width - 1), "--speculative-eagle-topk", "1"),
            *("--speculative-num-draft-tokens", str(system.width), *flags),
        ]

    def _target(self, system: System, place: Placement, link: list[str]) -> ServerSpec:
        # One server serves every narrower width on a CPU, but a GPU captures only half and full.
        reachable = system.width in (AUTO_WIDTH // 2, AUTO_WIDTH) if self.gpus else system.width <= AUTO_WIDTH
        width = AUTO_WIDTH if reachable and system.is_spectre else system.width
        flags = ["--speculative-algorithm", "SPECTRE", *link]
        # Giving even the default width would make it the cap on trees too.
        flags += ["--speculative-num-draft-tokens", str(width)] if system.chosen_width else []
        flags += [*self._common_flags(), *self.spectre_flags]
        return sglang_spec("target" if system.is_spectre else "lookup", self.target, self.port, place, flags)

    def _llama_server(self, system: System, place: Placement) -> ServerSpec:
        if not (self.llama_server and self.llama_target and (self.llama_draft or not system.speculates)):
            raise BenchError(f"{system} needs --llama-server, --llama-target and, to draft, --llama-draft")
        port, threads = self.port + 3, str(len(place.cores) or len(self.cores))
        context = passthrough.count_of(self.target_flags, "--context-length", default=LLAMA_CONTEXT_TOKENS)
        command = [self.llama_server, "--model", self.llama_target]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        command += ["--threads", threads, "--parallel", str(self.max_running_requests)]
        command += ["--kv-unified", "--ctx-size", str(context)]
        # Its default samplers truncate the distribution, and SGLang's do not.
        command += ["--top-k", "0", "--top-p", "1", "--min-p", "0"]
        if system.speculates:
            command += ["--spec-type", "draft-simple", "--spec-draft-model", str(self.llama_draft)]
            command += ["--spec-draft-n-max", str(system.width - 1), "--spec-draft-threads", threads]
        return ServerSpec(system.kind, (*command, *self.llama_flags), port, place, ready_path="/health")
