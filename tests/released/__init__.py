"""What release 3d0a501 wrote and took, and users may still have."""

import json
from pathlib import Path

RECORDED = Path(__file__).with_name("3d0a501")


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())
