"""The command line. Commands import the compiler only when they run, so that help is quick."""

import errno
import io
import os
import sys
import warnings
from typing import Annotated

import typer

from clmlc.cli import (
    android,
    chat,
    clml,
    common,
    debugging,
    demo,
    evaluation,
    inspection,
    models,
    tuning,
)
from clmlc.errors import Error
from clmlc.version import VERSION

_FAILED_WRITES = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)

app = typer.Typer(
    help="Compile neural networks for Adreno GPUs, and run them with OpenCL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("chat")(chat.chat)
app.command("compile")(models.compile_model)
app.command("run")(models.run)
app.command("bench")(models.bench)
app.command("eval")(evaluation.evaluate)
app.command("tune")(tuning.tune)
app.command("calibrate")(tuning.calibrate)
app.command("inspect")(inspection.inspect)
app.command("profile")(debugging.profile)
app.command("verify")(debugging.verify)
app.command("doctor")(debugging.doctor)
app.command("adreno-setup")(inspection.adreno_setup)
app.command("android-library")(android.android_library)
app.add_typer(clml.app, name="clml")


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"clmlc {VERSION}")
        raise typer.Exit


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {common.for_terminal(message)}\n"
    if sys.stdout is None:
        sys.exit("error: Cannot write the output: stdout is closed. Send it to /dev/null instead.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="clmlc")
        finally:
            sys.stdout.flush()
    except Error as error:
        sys.exit(f"error: {common.for_terminal(error)}")
    except OSError as error:
        if error.filename or error.errno not in _FAILED_WRITES:
            raise
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        # A reader such as `head` that has had enough needs no message.
        is_quiet = error.errno == errno.EPIPE
        sys.exit(1 if is_quiet else f"error: Cannot write the output: {error.strerror}.")
