# The default pair's target, small enough for a CPU. Its drafter is smollm2-draft.yaml.
#   python -m sglang.launch_server --config configs/smollm2-target.yaml
model-path: HuggingFaceTB/SmolLM2-1.7B-Instruct
port: 30000
speculative-algorithm: SPECTRE
spectre-zmq-port: 30009
# On a machine with no GPU, also pass --disable-overlap-schedule.
