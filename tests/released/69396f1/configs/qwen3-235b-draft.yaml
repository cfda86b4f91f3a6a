# The drafter for qwen3-235b-target.yaml, on a ninth GPU. On another machine, both sides also need
# spectre-zmq-addr and spectre-keys.
#   python -m sglang.launch_server --config configs/qwen3-235b-draft.yaml
model-path: Qwen/Qwen3-0.6B
port: 30001
spectre-role: draft
spectre-zmq-port: 30009
# A draft waits for at most one native batch, so small prefill chunks keep that wait short.
chunked-prefill-size: 2048
