"""SGLang's server on the graph platform. Its workers are forked, and so get it too."""

import spectre.cpu
from rigs import forking_server
from spectre.host.release import tables

spectre.cpu.PLATFORM_CLASS = "tests.graphs.platform:GraphPlatform"


def _undo_cpu_defaults():
    from spectre.cpu import defaults

    declare = defaults.declare_resolution

    def declare_with_graphs(server_args, source, disable_cuda_graph=None, **settings):
        declare(server_args, source, **settings)

    defaults.declare_resolution = declare_with_graphs
    for target, (_, name) in list(tables.CPU_HOOKS.items()):
        if name in ("hooks:narrow_weights", "hooks:refuse_weight_update"):
            del tables.CPU_HOOKS[target]


def _prepare_when_it_is_a_scheduler():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def prepare(*args, **kwargs):
        from tests.graphs.platform import prepare_scheduler

        prepare_scheduler()

    HookRegistry.register(
        "sglang.srt.managers.scheduler.Scheduler.init_model_worker", prepare, HookType.BEFORE
    )


if __name__ == "__main__":
    _undo_cpu_defaults()
    _prepare_when_it_is_a_scheduler()
    forking_server.run()
