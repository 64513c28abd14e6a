"""Where our data lives in a W&B run, and how it is fetched from the service."""

import tempfile
from pathlib import Path
from typing import Any

from e2am_track.records.document import RunDocument
from e2am_track.records.folder import DOCUMENT, read_limited
from e2am_track.records.schema import MAX_DOCUMENT_BYTES, UnreadableRun

SUMMARY_KEY = "e2am/summary"  # the totals as JSON text, which a search returns and a resumed run gets back
FOLDER = "e2am"  # among the run's files
TIMEOUT_S = 20


def document_in(files_dir: str | Path) -> RunDocument | None:
    """Raises `UnreadableRun`."""
    path = Path(files_dir, FOLDER, DOCUMENT)
    return RunDocument.from_json(read_limited(path)) if path.exists() else None


def download_document(api_run: Any) -> RunDocument | None:
    """None for a run that has not stored one yet. Raises `UnreadableRun`."""
    name = f"{FOLDER}/{DOCUMENT}"
    with tempfile.TemporaryDirectory() as folder:
        for file in api_run.files([name]):
            if file.size > MAX_DOCUMENT_BYTES:
                raise UnreadableRun(f"{name} is larger than {MAX_DOCUMENT_BYTES:,} bytes, the limit for a run document")
            if file.name == name and file.size:  # the service lists a missing file as an empty one
                file.download(folder).close()
        return document_in(folder)
