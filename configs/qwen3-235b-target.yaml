# The paper's Qwen3-235B target, on eight H200s. Its drafter is qwen3-235b-draft.yaml.
#   python -m sglang.launch_server --config configs/qwen3-235b-target.yaml
model-path: Qwen/Qwen3-235B-A22B
port: 30000
speculative-algorithm: SPECTRE
spectre-zmq-port: 30009
# The paper ran hybrid at width 4, which at TP8 and a full batch simulates slower than plain decoding.
# So auto chooses the mode and the width.
max-running-requests: 128
tp-size: 8
# Verifying at TP8 is so fast that the drafter keeps up only on a shortened context.
spectre-context-keep: 0.1
