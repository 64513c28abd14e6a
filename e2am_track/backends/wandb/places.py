"""The three ways to a W&B run: the live object, and for one that has ended its offline folder or the service."""

import tempfile
import threading
import time
from contextlib import suppress
from glob import escape
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from e2am_track.backends.progress import standing
from e2am_track.backends.wandb import offline
from e2am_track.backends.wandb.layout import FOLDER, SUMMARY_KEY, TIMEOUT_S, document_in, download_document
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.folder import DOCUMENT, write_file
from e2am_track.records.schema import UnreadableRun

_DOWNLOAD_WAIT_S = 2.5  # at a time, so that a run which ends meanwhile still gets its totals
_DOWNLOAD_PATIENCE_S = 60.0
_keys_added: "WeakKeyDictionary[Any, set[str]]" = WeakKeyDictionary()  # by W&B run


class Live:
    """Every call but the download of an earlier session's file goes only as far as W&B's local process."""

    def __init__(self, run: Any) -> None:
        self.run = run
        self._download: threading.Thread | None = None
        self._downloaded: RunDocument | None = None
        self._give_up_at = 0.0

    def stored(self, ours: Summary) -> RunDocument | None:
        run, folder = self.run, Path(self.run.dir, FOLDER)
        is_first_here = not folder.exists()
        # A forked run has its parent's summary too, but not its energy.
        summaries = _summaries(run.summary.get(SUMMARY_KEY)) if run.resumed or not is_first_here else []
        document = document_in(run.dir)
        if document is None and run.offline:
            document = self._of_earlier_folder()
        elif document is None and summaries:
            document = self._of_service(may_wait=ours.status == "running")
        stored = standing(document, summaries)
        if is_first_here and run.offline:
            # `wandb sync` uploads only files that the run has named, and `e2am sync` cannot name one after a kill.
            folder.mkdir(parents=True)
            if stored is not None:
                write_file(folder / DOCUMENT, stored.to_json())
            run._publish_file(f"{FOLDER}/{DOCUMENT}")
        return stored

    def put_summary(self, values: dict[str, Any]) -> None:
        self.run.summary.update(values)
        # W&B's closing lines list the first ten keys of the alphabet, which must not all become ours.
        settings, named = self.run._settings, _keys_added.setdefault(self.run, set())
        settings.max_end_of_run_summary_metrics += len(values.keys() - named)
        settings.max_end_of_run_history_metrics += len(values.keys() - named)
        named.update(values)

    def put_files(self, files: dict[str, str]) -> None:
        for path in _write_all(files, self.run.dir):
            self.run._publish_file(str(path.relative_to(self.run.dir)))

    def _of_earlier_folder(self) -> RunDocument | None:
        """Offline, each session of one run id has a folder, and W&B restores nothing."""
        here = Path(self.run.dir).parent
        others = (each for each in here.parent.glob(f"offline-run-*-{escape(self.run.id)}") if each != here)
        ours = (each for each in others if (each / f"run-{self.run.id}.wandb").exists())
        return next(filter(None, map(offline.stored_document, sorted(ours, reverse=True))), None)

    def _of_service(self, may_wait: bool) -> RunDocument | None:
        def download() -> None:
            with suppress(Exception):  # the totals go on from the summary, and only the earlier curves are missed
                self._downloaded = download_document(self.run._public_api().run(self.run.path))

        if self._download is None:
            self._download = threading.Thread(target=download, name="e2am-download", daemon=True)
            self._download.start()
            self._give_up_at = time.monotonic() + _DOWNLOAD_PATIENCE_S
            self._download.join(_DOWNLOAD_WAIT_S)
        if self._download.is_alive() and may_wait and time.monotonic() < self._give_up_at:
            raise TimeoutError("the earlier session's file is slow to come")
        return self._downloaded


class OfflineFolder:
    """Its log cannot be added to, but the reader and `wandb sync` take the document from its files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def stored(self, ours: Summary) -> RunDocument | None:
        if not self._folder.is_dir():
            raise FileNotFoundError(f"the offline run {self._folder} is gone")
        return offline.stored_document(self._folder)

    def put_summary(self, values: dict[str, Any]) -> None:
        pass

    def put_files(self, files: dict[str, str]) -> None:
        _write_all(files, self._folder / "files")


class Service:
    """Through the public API, which unlike resuming the run leaves its state, history and metadata alone."""

    def __init__(self, path: str) -> None:
        import wandb

        self._run = wandb.Api(timeout=TIMEOUT_S).run(path)

    def stored(self, ours: Summary) -> RunDocument | None:
        return standing(download_document(self._run), _summaries(self._run.summary_metrics.get(SUMMARY_KEY)))

    def put_summary(self, values: dict[str, Any]) -> None:
        self._run.summary.update(values)

    def put_files(self, files: dict[str, str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for path in _write_all(files, folder):
                self._run.upload_file(str(path), root=folder)


def _summaries(text: object) -> list[Summary]:
    with suppress(UnreadableRun):
        return [Summary.from_json(str(text))]
    return []


def _write_all(files: dict[str, str], files_dir: str | Path) -> list[Path]:
    folder = Path(files_dir, FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_file(folder / name, content)
    return [folder / name for name in files]
