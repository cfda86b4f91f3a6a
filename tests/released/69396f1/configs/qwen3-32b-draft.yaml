# The drafter for qwen3-32b-target.yaml. Give it its own GPU with CUDA_VISIBLE_DEVICES.
#   python -m sglang.launch_server --config configs/qwen3-32b-draft.yaml
model-path: Qwen/Qwen3-0.6B
port: 30001
spectre-role: draft
spectre-zmq-port: 30009
# A draft waits for at most one native batch, so small prefill chunks keep that wait short.
chunked-prefill-size: 2048
