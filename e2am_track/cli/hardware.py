import json
import sys
from typing import Annotated, Any

import typer

from e2am_track.sampler.survey import survey
from e2am_track.text import printable


def hardware(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Say what will be measured or estimated on this machine, and how to improve it."""
    found: dict[str, Any] = survey()
    if as_json:
        json.dump(found, sys.stdout, indent=2)
        print()
        return
    for device in found["devices"]:
        basis = "measured" if device["measured"] else "estimated" if device["method"] else "unknown"
        print(printable(f"{device['kind'].upper():4} {device['name']}: {basis} ({device['method'] or 'no sensor'})"))
    if not any(device["kind"] == "gpu" for device in found["devices"]):
        print("GPU  none found")
    print("\nTo improve it:" if found["advice"] else "\nEverything that can be measured here is.")
    for advice in found["advice"]:
        print(f"- {advice}")
