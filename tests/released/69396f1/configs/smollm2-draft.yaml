# The drafter for smollm2-target.yaml.
#   python -m sglang.launch_server --config configs/smollm2-draft.yaml
model-path: HuggingFaceTB/SmolLM2-135M-Instruct
port: 30001
spectre-role: draft
spectre-zmq-port: 30009
# On a machine with no GPU, also pass --disable-overlap-schedule.
