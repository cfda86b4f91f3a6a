"""What a role refuses only on SGLang 1.0, once the model is known."""

from typing import Any

from spectre.host import is_unlimited_ocr_v2, model_config_of, resolving_view, uses_ssm_state
from spectre.plugin.validation import window_shape
from spectre.settings import Settings, SettingsError


def check(server_args: Any, settings: Settings) -> None:
    args, model = resolving_view(server_args), model_config_of(server_args)
    # Its scheduler splices tokens into replies, and its graphs read their own input.
    if is_unlimited_ocr_v2(model.hf_config):
        raise SettingsError(
            f"Unlimited-OCR v2 cannot have the {settings.role} role; choose another --model-path"
        )
    # These reach deep into what 1.0 rewrote, and their server tests have not passed on it.
    untested = {"a model with recurrent layers": uses_ssm_state(model)}
    if settings.role == "draft":
        has_one_shape = window_shape(model) == (model.get_total_num_kv_heads(), model.head_dim)
        untested["a model whose sliding-window layers have a shape of their own"] = not has_one_shape
    else:
        untested["LoRA"] = args.enable_lora or args.lora_paths
        untested["PD disaggregation"] = args.disaggregation_mode == "decode"
    for feature, is_used in untested.items():
        if is_used:
            raise SettingsError(
                f"{feature} is untested in the {settings.role} role on SGLang 1.0; install sglang==0.5.23"
            )
