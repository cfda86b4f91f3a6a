# The paper's Qwen3-235B target, on eight H200s. Its drafter is qwen3-235b-draft.yaml.
#   python -m sglang.launch_server --config configs/qwen3-235b-target.yaml
model-path: Qwen/Qwen3-235B-A22B
port: 30000
speculative-algorithm: SPECTRE
spectre-zmq-port: 30009
# The paper's settings. Without these two lines, auto chooses the mode and the width.
spectre-mode: hybrid
speculative-num-draft-tokens: 4
max-running-requests: 128
tp-size: 8
# Verifying at TP8 is so fast that the drafter keeps up only on a shortened context.
spectre-context-keep: 0.1
