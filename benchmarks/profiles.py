"""The set-ups that the experiments run on: this project's CPU pair, and the paper's three."""

from dataclasses import dataclass

from spectre.launch import DEFAULT_DRAFT, DEFAULT_TARGET


@dataclass(frozen=True)
class Profile:
    target: str
    draft: str
    target_args: str = ""
    eagle3_model: str | None = None
    context_keep: float = 0.0
    on_gpu: bool = True

    @property
    def max_running_requests(self) -> int:
        return 128 if self.on_gpu else 16


PROFILES = {
    "cpu": Profile(DEFAULT_TARGET, DEFAULT_DRAFT, on_gpu=False),
    "qwen3-32b": Profile("Qwen/Qwen3-32B", "Qwen/Qwen3-0.6B", eagle3_model="AngelSlim/Qwen3-32B_eagle3"),
    "r1-distill-32b": Profile(
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
    ),
    "qwen3-235b": Profile(
        "Qwen/Qwen3-235B-A22B",
        "Qwen/Qwen3-0.6B",
        target_args="--tp-size 8",
        eagle3_model="lmsys/Qwen3-235B-A22B-EAGLE3",
        context_keep=0.1,
    ),
}
