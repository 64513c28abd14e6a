import os
import sys

import pytest

from e2am_track.cli import main


@pytest.fixture
def e2am(monkeypatch, capsys):
    """Runs the command in this process, checks its exit code and returns what it printed."""

    def run(*arguments, returncode=0):
        monkeypatch.setattr(sys, "argv", ["e2am", *map(str, arguments)])
        monkeypatch.setattr("os.environ", os.environ.copy())
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert (exit.value.code or 0) == returncode, printed.err
        return printed

    return run
