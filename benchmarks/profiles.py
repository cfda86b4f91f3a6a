"""The only set-up that the experiments run on."""

PROFILES = {"cpu": None}
