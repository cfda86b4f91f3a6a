"""The SGLang platform for machines with no accelerator.

SGLang calls both entry points in every process, so nothing heavy is imported until the platform is chosen.
"""

from spectre.cpu.activation import is_wanted

PLATFORM_CLASS = "spectre.cpu.platform:CpuPlatform"
ATTENTION_BACKEND = "spectre_cpu"


def activate() -> str | None:
    """The platform entry point: our class's name, or None to leave the choice to SGLang."""
    return PLATFORM_CLASS if is_wanted() else None


def register() -> None:
    """The plugin entry point: register the platform's hooks if it is the one in use."""
    if is_wanted():
        from spectre.cpu.hooks import register_hooks

        register_hooks()
