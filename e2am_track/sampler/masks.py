"""Which cards a variable such as CUDA_VISIBLE_DEVICES leaves visible."""

import re
from collections.abc import Callable, Sequence


def apply_mask(
    mask: str | None, uuids: Sequence[str], parent_of: Callable[[str], str | None] | None = None
) -> list[str]:
    """`uuids` are in the runtime's order. As in CUDA, an invalid entry ends the list and a repeated one empties it."""
    if mask is None:
        return list(uuids)
    entries = [entry.strip() for entry in mask.split(",")]
    visible = []
    for position, entry in enumerate(entries):
        if entry in entries[:position]:
            return []
        if (uuid := _card(entry, uuids, parent_of)) is None:
            break
        visible.append(uuid)
    return visible


def _card(entry: str, uuids: Sequence[str], parent_of: Callable[[str], str | None] | None) -> str | None:
    if index := re.match(r"\+?(\d+)", entry):
        return uuids[int(index[1])] if int(index[1]) < len(uuids) else None
    if entry.startswith("MIG-GPU-"):  # the older form names its card
        entry = entry.removeprefix("MIG-").partition("/")[0]
    if entry.startswith("MIG-"):
        return parent_of(entry) if parent_of else None
    matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None
