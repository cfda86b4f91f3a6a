"""Decides what a target's round drafts, waits for and verifies. It takes values, and returns values."""
