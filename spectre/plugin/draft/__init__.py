"""The drafter's role, where it touches SGLang."""
