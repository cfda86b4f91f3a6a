"""The target's role, where it touches SGLang."""
