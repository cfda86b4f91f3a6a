"""Runs SGLang's own graph runner on a CPU, with graphs that record and replay as a card's do."""
