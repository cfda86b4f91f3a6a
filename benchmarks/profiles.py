"""The models that the experiments run on."""

from typing import NamedTuple

from spectre.launch import DEFAULT_DRAFT, DEFAULT_TARGET


class Profile(NamedTuple):
    target: str
    draft: str


PROFILES = {"cpu": Profile(DEFAULT_TARGET, DEFAULT_DRAFT)}
