"""SGLang's server, with two mistakes in recurrent states that GPU kernels have been seen to make."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from rigs import forking_server


def plant(*_):
    from spectre.plugin.target import recurrent, worker

    commit, decode, before_verify = recurrent.commit_states, worker.SpectreWorker._decode, []

    def commit_wrongly(target_worker, batch, accepted, width):
        states = batch.req_to_token_pool.mamba_pool.mamba_cache
        before_verify[:] = [states.temporal.clone()] if width == 4 else []
        if width == 2:  # The kernel spaced the requests by its own width, and not by the buffer's.
            written = states.intermediate_ssm[:, : len(accepted), :width].flatten(1, 2).clone()
            states.intermediate_ssm.flatten(1, 2)[:, : written.shape[1]] = written
        commit(target_worker, batch, accepted, width)

    def decode_without_the_last_verify(self, batch, candidates):
        if before_verify:
            batch.req_to_token_pool.mamba_pool.mamba_cache.temporal.copy_(before_verify.pop())
        return decode(self, batch, candidates)

    recurrent.commit_states, worker.SpectreWorker._decode = commit_wrongly, decode_without_the_last_verify


if __name__ == "__main__":
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_model_worker", plant, HookType.BEFORE)
    forking_server.run()
