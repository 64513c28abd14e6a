"""The user's open SummaryWriters, and which of them belong to one training."""

import os
import re
import threading
from dataclasses import dataclass, field

from e2am_track.patches import after_fork

_SPLIT = re.compile(r"(?i)(?:^|[_.-])(train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|test|dev)$")


@dataclass(eq=False)
class Training:
    home: str  # the folder that our events go under
    folders: set[str] = field(default_factory=set)  # of its writers, open or closed
    open_writers: set[int | str] = field(default_factory=set)  # by id, or by folder if made before we watched
    thread_id: int = field(default_factory=threading.get_ident)
    has_scalars: bool = False
    was_followed: bool = False
    replaced_by: "Training | None" = None

    def takes(self, folder: str) -> bool:
        """Whether a new writer there is this training's: another split of it, or made along with its first."""
        if any(_without_split(each) == _without_split(folder) for each in self.folders):
            return True
        is_sibling = any(os.path.dirname(each) == os.path.dirname(folder) for each in self.folders)
        return is_sibling and not self.has_scalars and self.thread_id == threading.get_ident()


trainings: list[Training] = []  # oldest first; kept only while we watch, as closing would otherwise go unseen
after_fork(trainings.clear)


def split_of(folder: str) -> str | None:
    """`val` for `runs/a/val` and `runs/a_val`."""
    return found[1].lower() if (found := _SPLIT.search(os.path.basename(folder))) else None


def new_training(folder: str) -> Training:
    """`runs/a/train` is at home in `runs/a`, but `runs/test` is not in `runs`, which holds other trainings."""
    parent, name = os.path.split(folder)
    is_split = split_of(folder) == name.lower() and os.path.basename(parent).lower() not in ("runs", "logs")
    return Training(parent if is_split else folder, {folder})


def is_inside(folder: str, outer: str) -> bool:
    return folder.startswith(os.path.join(outer, ""))


def current() -> Training | None:
    """The calling thread's newest training, or else anyone's."""
    known = [each for each in trainings if each.replaced_by is None]
    own = [each for each in known if each.thread_id == threading.get_ident()]
    return (own or known)[-1] if known else found_open()


def home_of_open(log_dir: str | None) -> str | None:
    """The current training's home, unless `log_dir` is somewhere else."""
    training = current()
    return training.home if training and log_dir in (None, training.home, *training.folders) else None


def found_open() -> Training | None:
    """The newest among writers that were made unseen. Each has a thread for as long as it is open."""
    folders = [folder for thread in threading.enumerate() if (folder := _folder_written_by(thread))]
    if not folders:
        return None
    # `add_scalars` opens further files in subfolders.
    newest = next((each for each in folders if is_inside(folders[-1], each)), folders[-1])
    together = [each for each in folders if _without_split(each) == _without_split(newest)]
    training = new_training(together[0])
    training.folders, training.open_writers, training.has_scalars = {*together}, {*together}, True
    return training


def _without_split(folder: str) -> str:
    parent, name = os.path.split(folder)
    return os.path.normpath(os.path.join(parent, _SPLIT.sub("", name)))


def _folder_written_by(thread: threading.Thread) -> str | None:
    path = None
    if type(thread).__name__ == "_AsyncWriterThread":  # TensorBoard's, which torch uses
        path = getattr(getattr(getattr(thread, "_record_writer", None), "_writer", None), "filename", None)
    elif type(thread).__name__ == "_EventLoggerThread":  # tensorboardX's
        path = getattr(getattr(thread, "_record_writer", None), "_file_name", None)
    if path is None or "://" in os.fsdecode(path) or not os.path.exists(path):
        return None
    return os.path.dirname(os.path.abspath(os.fsdecode(path)))
