"""Lets SGLang's own graph runner capture and replay on the CPU platform, with a backend of the caller's."""


def keep_graphs_on():
    """In the launcher, before the arguments are resolved."""
    from spectre.cpu import defaults

    declare = defaults.declare_resolution

    def declare_with_graphs(server_args, source, disable_cuda_graph=None, **settings):
        declare(server_args, source, **settings)

    defaults.declare_resolution = declare_with_graphs


def replay_as_on_a_gpu():
    """In the scheduler, before its worker is built."""
    import torch
    from sglang.srt.distributed import parallel_state
    from sglang.srt.model_executor import forward_batch_info, model_runner
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner
    from sglang.srt.runtime_context import get_flags

    parallel_state.get_current_device_stream_fast = torch.cpu.current_stream
    # On a CPU SGLang replays decode batches only, and would run every verify eagerly.
    forward_batch_info.ForwardMode.is_cpu_graph = forward_batch_info.ForwardMode.is_cuda_graph
    decode_cuda_graph_runner.get_or_create_global_graph_capture_stream = torch.cpu.Stream

    # It also captures only under torch.compile, which must be off again before the runner looks.
    class Compiling:
        capture = type(get_flags().capture)(enable_torch_compile=True)

    cuda_graph_setup.get_flags = Compiling
    # SGLang 1.0 asks no platform which runner a CPU gets.
    cuda_graph_setup.CPUGraphRunner = decode_cuda_graph_runner.DecodeCudaGraphRunner
    model_runner.ModelRunner._uses_cpu_graph_attention_backend = lambda runner: True
