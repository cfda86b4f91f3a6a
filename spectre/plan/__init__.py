"""Predicts what a pair would gain, from two running servers that need no plugin."""
