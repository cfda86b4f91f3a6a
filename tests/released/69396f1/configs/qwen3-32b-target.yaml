# The paper's Qwen3-32B target, on one H200. Its drafter is qwen3-32b-draft.yaml.
#   python -m sglang.launch_server --config configs/qwen3-32b-target.yaml
model-path: Qwen/Qwen3-32B
port: 30000
speculative-algorithm: SPECTRE
spectre-zmq-port: 30009
# The paper's settings. Without these two lines, auto chooses the mode and the width.
spectre-mode: hybrid
speculative-num-draft-tokens: 4
max-running-requests: 128
