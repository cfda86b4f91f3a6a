"""What earlier releases wrote and took, and users may still have."""

import json
from pathlib import Path

# Both were called 0.1.0.
RELEASES = [Path(__file__).with_name(commit) for commit in ("3d0a501", "69396f1")]


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())
