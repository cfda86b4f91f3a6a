"""What a role refuses only on SGLang 1.0, once the model is known."""

from typing import Any

from spectre.host import is_unlimited_ocr_v2, model_config_of
from spectre.settings import Settings, SettingsError


def check(server_args: Any, settings: Settings) -> None:
    # Its scheduler splices tokens into replies, and its graphs read their own input.
    if is_unlimited_ocr_v2(model_config_of(server_args).hf_config):
        raise SettingsError(
            f"Unlimited-OCR v2 cannot have the {settings.role} role; choose another --model-path"
        )
