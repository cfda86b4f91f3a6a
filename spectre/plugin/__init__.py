"""Everything that touches SGLang's server."""


def register() -> None:
    """The plugin entry point. SGLang calls it in every process, whether or not SPECTRE has a role there."""
    from spectre.plugin.hooks import register_launch_hooks
    from spectre.plugin.target.algorithm import register_algorithm

    register_launch_hooks()
    register_algorithm()
