"""The architectures that people run on a CPU, as SGLang implements them."""

from spectre.host import LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

EntryClass = [LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM]
