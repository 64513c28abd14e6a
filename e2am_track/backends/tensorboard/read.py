"""Reads a run back from the event files that our sink wrote."""

from collections.abc import Iterator
from pathlib import Path

from e2am_track.backends.progress import as_of, standing
from e2am_track.backends.tensorboard.events import read_json_texts
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.stored import StoredRun

DOCUMENT_TAG, SUMMARY_TAG = "e2am/run.json", "e2am/summary"
FILE_NAME = "events.out.tfevents.{}.e2am"


def read_events(folder: Path) -> Iterator[StoredRun]:
    if (stored := stored_document(folder)) is not None:
        document = as_of(stored, _our_files(folder)[-1].stat().st_mtime)
        yield StoredRun(document.summary, str(folder), lambda: document, document.params)


def stored_document(folder: Path) -> RunDocument | None:
    """Raises `UnreadableRun`."""
    document_text, summary_texts = None, list[bytes]()
    for path in reversed(_our_files(folder)):
        later, summary_texts = summary_texts, []
        for tag, text in read_json_texts(path):
            if tag == DOCUMENT_TAG:
                document_text, summary_texts = text, []
            elif tag == SUMMARY_TAG:
                summary_texts.append(text)
        summary_texts += later
        if document_text is not None:  # which holds every session before it
            break
    document = None if document_text is None else RunDocument.from_json(document_text)
    return standing(document, [Summary.from_json(text) for text in summary_texts])


def _our_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(FILE_NAME.format("*")))
