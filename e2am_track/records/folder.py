"""A run's folder: where it is, what is in it, and reading it back even if the run was killed."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from e2am_track.records.document import RunDocument, Scalar, Summary
from e2am_track.records.journal import JournalReader
from e2am_track.records.ledger import Ledger
from e2am_track.records.schema import MAX_DOCUMENT_BYTES, UnreadableRun
from e2am_track.text import file_name

DOCUMENT, METRICS, CONFIG, PAGE = "run.json", "metrics.json", "config.yaml", "report.html"
JOURNAL = Path("journal", "main.jsonl")


def run_dir_for(output_dir: str, project: str, run_name: str, run_id: str) -> Path:
    """Absolute, so that a later `chdir` is harmless. The id keeps runs of one name apart."""
    return Path(output_dir).expanduser().absolute() / file_name(project) / f"{file_name(run_name)}-{run_id[:8]}"


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file whole or not at all, so a full disk or a second writer never damages it."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def save_document(document: RunDocument, folder: Path) -> None:
    """Write `run.json`, `metrics.json` and `config.yaml`."""
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / DOCUMENT, document.to_json())
    write_file(folder / METRICS, document.metrics_json())
    write_file(folder / CONFIG, config_yaml(document.settings))


def config_yaml(settings: Mapping[str, Scalar]) -> str:
    """JSON's scalars are YAML too, and importing a YAML writer would add a tenth to the cost of a short run."""
    known = ((name, value) for name, value in settings.items() if value is not None and name.isidentifier())
    return "".join(f"{name}: {json.dumps(value, ensure_ascii=not str(value).isprintable())}\n" for name, value in known)


def find_run_dirs(root: Path) -> Iterator[Path]:
    """Every run folder at or below `root`."""
    for folder, subfolders, files in os.walk(root):
        if DOCUMENT in files or (JOURNAL.parent.name in subfolders and Path(folder, JOURNAL).exists()):
            subfolders.clear()
            yield Path(folder)
        subfolders.sort()


def read_ledger(run_dir: Path, journal: Path = JOURNAL) -> Ledger:
    """Replay a journal. Raises `UnreadableRun`."""
    records = JournalReader(run_dir / journal).read()
    start = next(records, None)
    if start is None or start.get("type") != "start":
        raise UnreadableRun("its journal has no first record")
    ledger = Ledger(start)
    for record in records:
        with suppress(UnreadableRun):  # later records carry the totals anyway
            ledger.add(record)
    return ledger


def is_running(ledger: Ledger, run_dir: Path) -> bool:
    """Whether the process that writes this journal is still at it."""
    import platform

    import psutil

    if ledger.end:
        return False
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        writer = ledger.start["writer"]
        if writer["host"] != platform.node():
            # On another machine only silence tells. A long run journals every thousandth of its age.
            allowed_s = 60 + 3 * max(ledger.start["settings"]["interval_s"], ledger.sample.get("time_s", 0) / 1000)
            return time.time() - (run_dir / JOURNAL).stat().st_mtime < allowed_s
        with suppress(psutil.Error):
            process = psutil.Process(writer["pid"])
            # The tolerance allows for clock adjustments, which shift the reported creation time.
            return abs(process.create_time() - writer["created_s"]) < 5 and process.status() != psutil.STATUS_ZOMBIE
    return False


def read_document(run_dir: Path) -> RunDocument:
    """The stored document, or else what the journal holds, as `running` or `killed`. Raises `UnreadableRun`."""
    if (run_dir / DOCUMENT).exists():
        return RunDocument.from_json(read_limited(run_dir / DOCUMENT))
    ledger = read_ledger(run_dir)
    return ledger.document("running" if is_running(ledger, run_dir) else "killed")


def read_summary(run_dir: Path) -> Summary:
    """Like `read_document(run_dir).summary`, without reading the series."""
    if (run_dir / METRICS).exists():
        return Summary.from_json(read_limited(run_dir / METRICS))
    return read_document(run_dir).summary


def read_limited(path: Path) -> bytes:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UnreadableRun(f"{path.name} is larger than {MAX_DOCUMENT_BYTES:,} bytes, the limit for a run document")
    return path.read_bytes()
