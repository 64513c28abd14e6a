"""The `e2am` command. Each command is a thin function in the module of its name, imported only when it is called."""

import sys
from importlib import import_module

from e2am_track.text import printable
from e2am_track.version import __version__

COMMANDS = (
    "run", "train", "report", "leaderboard", "compare", "dashboard", "optimize", "benchmark", "sync", "hardware",
)  # fmt: skip


def main() -> None:
    import typer

    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback(help="Energy, carbon and compute of ML training.", invoke_without_command=True)
    def options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
        if version:
            print(__version__)

    called = [name for name in sys.argv[1:2] if name in COMMANDS]
    for name in called or COMMANDS:
        module = import_module(f"{__name__}.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(getattr(module, name))
    try:
        app(prog_name="e2am")
    except (ValueError, OSError, ImportError) as error:  # what bad input raises, each with a message for the user
        print("e2am:", *map(printable, str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
