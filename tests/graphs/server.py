"""SGLang's server on the graph platform. Its workers are forked, and so get it too."""

import spectre.cpu
from rigs import forking_server
from rigs.graphs import keep_graphs_on
from spectre.host.release import tables

spectre.cpu.PLATFORM_CLASS = "tests.graphs.platform:GraphPlatform"


def _undo_cpu_defaults():
    keep_graphs_on()
    for target, (_, name) in list(tables.CPU_HOOKS.items()):
        if name == "hooks:refuse_weight_update":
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
