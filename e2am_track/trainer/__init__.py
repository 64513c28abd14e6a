"""A PyTorch training loop with the measurements built in."""

from e2am_track.safety import require

require("torch", "torch")

from e2am_track.trainer.callbacks import Callback, EarlyStopping  # noqa: E402
from e2am_track.trainer.loop import Trainer  # noqa: E402
from e2am_track.trainer.result import FitResult  # noqa: E402

__all__ = ["Callback", "EarlyStopping", "FitResult", "Trainer"]
