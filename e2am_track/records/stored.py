"""A run read back from a folder or a tracker.

A reader is a generator over one source. For each e2am run there it yields a `StoredRun`, or a `Skipped` if that run
alone cannot be read; runs that e2am never wrote to are passed over in silence. When the source as a whole cannot be
read it raises ValueError, OSError or ImportError, with a message for the user. Listing downloads nothing that the
tracker's search does not return: the document comes later, through `fetch`. No credential may appear in any field.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.resume import session_ids

IMPORTED_METHOD = "integrated from MLflow system metrics"


def is_imported(summary: Summary) -> bool:
    """Whether the run was made without e2am, so that only its GPUs' energy is known."""
    return IMPORTED_METHOD in (summary.energy_method or "")


@dataclass(frozen=True)
class Skipped:
    source: str  # names the run, as `StoredRun.source` would
    reason: str


@dataclass(frozen=True, repr=False, eq=False)
class StoredRun:
    """The summary's fields are attributes too: `run.energy_j`."""

    summary: Summary
    source: str  # what `load` takes to find this run again: a folder, mlflow:<run id> or wandb:<entity>/<project>/<run>
    fetch: Callable[[], RunDocument]  # raises ValueError (such as `UnreadableRun`) or OSError
    params: dict[str, str] = field(default_factory=dict)  # the hyperparameters, where listing gives them
    url: str | None = None  # the run's page in its tracker
    run_dir: Path | None = None  # only for e2am's own run folder, where reports are written by default

    @cached_property
    def document(self) -> RunDocument:
        """Everything stored about the run, fetched on first use."""
        return self.fetch()

    def session_ids(self) -> set[str]:
        """The run ids whose totals this run holds. Fetches the document of a resumed run."""
        return {self.summary.run_id, *(session_ids(self.document) if self.summary.sessions > 1 else ())}

    def __getattr__(self, name: str) -> Any:
        if name not in Summary.__dataclass_fields__:
            raise AttributeError(f"A stored run has no attribute {name!r}")
        return getattr(self.summary, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *Summary.__dataclass_fields__]

    def __repr__(self) -> str:
        shown = ("project", "run_name", "status", "energy_j", "source")
        return f"StoredRun({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
