"""The `calib` command: finds the subcommand, and turns an error into one message and exit code 2."""

import atexit
import errno
import gc
import logging
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Annotated, Any, NoReturn, TextIO

import typer

from calib import errors
from calib.cli.output import complain, discard, say
from calib.cli.recipe import with_recipe
from calib.errors import CalibError, CalibWarning
from calib.version import __version__

# Each is a module in this package, with a function `command` and a string `EXAMPLE`.
COMMANDS = {
    "Calibrate": ("run", "table", "merge"),
    "Inspect": ("show", "diff", "lint", "convert", "plot"),
    "Quantize": ("export", "eval", "tune"),
    "TensorRT": ("build", "doctor"),
}
_ERROR = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main() -> NoReturn:
    # Imports create many objects and no garbage. Scanning them, then and at exit, would take half a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    invoke(sys.argv[1:])


def invoke(arguments: Sequence[str]) -> NoReturn:
    notices = _Notices()
    logging.getLogger("calib").addHandler(notices)
    logging.getLogger("calib").setLevel(logging.INFO)
    errors.speaks_in_flags = True
    try:
        with warnings.catch_warnings(), redirect_stdout(_stream_for_results(arguments)):
            warnings.simplefilter("default", CalibWarning)
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            application = _application(arguments[0] if arguments else None)
            application(arguments, prog_name="calib", obj=lambda: _application().commands)
    except SystemExit as stop:
        if not isinstance(stop.__context__, BrokenPipeError):
            raise
        # Typer and Rich exit with 1 on a closed pipe, which a CI gate reads as a finding.
        discard(sys.stdout)
        sys.exit(_PIPE_CLOSED)
    except CalibError as error:
        complain("error", str(error))
    except MemoryError:
        complain("error", "Out of memory. Lower --threads, --batch-size or --memory, or use smaller inputs.")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        # Python's own exit code would be 1 too.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            discard(sys.stdout)
            complain("error", f"The output cannot be written ({error.strerror}). Free some space.")
        else:
            traceback.print_exc()
            complain("error", "This is a bug in calib. Please report it, with the lines above.")
    finally:
        errors.speaks_in_flags = False
        logging.getLogger("calib").removeHandler(notices)
        logging.getLogger("calib").setLevel(logging.NOTSET)
    sys.exit(_ERROR)


def _stream_for_results(arguments: Sequence[str]) -> TextIO:
    """If a file is written to standard output, the results go to standard error instead."""
    is_taken = any(argument.endswith(("/dev/stdout", "/dev/fd/1")) for argument in arguments)
    return sys.stderr if is_taken else sys.stdout


def _application(wanted: str | None = None) -> Any:
    """The group of commands. Given a known one, it loads that alone, to start quickly."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(epilog="Example: calib run model.onnx images/ --preset imagenet -o model.cache")(_root)
    panels = {name: panel for panel, names in COMMANDS.items() for name in names}
    for name in [wanted] if wanted in panels else panels:
        module = import_module(f"calib.cli.{name}")
        epilog = f"Example: {module.EXAMPLE}"
        app.command(name, epilog=epilog, rich_help_panel=panels[name])(with_recipe(module.command))
    group = typer.main.get_group(app)
    for command in group, *group.commands.values():
        for switch in (each for each in command.params if getattr(each, "is_flag", False)):
            switch.metavar = ""  # Typer 0.31 would show <bool>, as if it took a value.
    return group


def _print_version(asked: bool) -> None:
    if asked:
        say(f"calib {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Make, compare and check TensorRT INT8 calibration caches ("tables"), and turn them into Q/DQ models."""


class _Notices(logging.Handler):
    """Prints each note once, though a command may choose its device or open its data several times."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (note := record.getMessage()) not in self._printed:
            self._printed.add(note)
            complain("note", note)
