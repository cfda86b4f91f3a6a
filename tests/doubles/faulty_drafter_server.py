"""SGLang's server, whose drafter has bugs that a sequence sets off by its number or its length."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from rigs import forking_server

IN_POLICY = 9001  # The number of a sequence, which gets its KV first
# The position of a step's first row
IN_RANKING, ON_EVERY_RANK, ON_ONE_RANK = 701, 751, 801


def plant(_result, scheduler, *_):
    from spectre.draft.admission import Admission
    from spectre.host import get_parallel
    from spectre.plugin.draft import engine
    from spectre.plugin.draft.engine import DraftEngine

    admit, step_batch, rank_tokens, position = (
        Admission.admit,
        DraftEngine.step_batch,
        engine.rank_tokens,
        [0],
    )

    def admit_and_fail(self, target, ask):
        admitted = admit(self, target, ask)
        assert IN_POLICY not in target.held.sequences, "planted"
        return admitted

    def build_or_fail(self, feeds, chunks):
        position[:] = feeds.positions[:1] or [0]
        assert position != [ON_EVERY_RANK], "planted"
        return step_batch(self, feeds, chunks)

    def rank_or_fail(*args):
        assert position != [IN_RANKING], "planted"
        return rank_tokens(*args)

    runner = scheduler.tp_worker.model_runner
    forward = runner._forward_raw

    def forward_or_fail(*args, **kwargs):
        assert not (position == [ON_ONE_RANK] and get_parallel().tp_rank == 1), "planted"
        return forward(*args, **kwargs)

    Admission.admit, DraftEngine.step_batch, engine.rank_tokens = admit_and_fail, build_or_fail, rank_or_fail
    runner._forward_raw = forward_or_fail


if __name__ == "__main__":
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_model_worker", plant, HookType.AFTER)
    forking_server.run()
