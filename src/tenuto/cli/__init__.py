"""The `tenuto` command. Nothing here imports torch until a command needs a model."""

import io
import sys

import typer

from tenuto.cli import sessions
from tenuto.cli.chat import chat
from tenuto.cli.demo import demo
from tenuto.cli.serve import serve
from tenuto.cli.talk import talk
from tenuto.cli.terminal import report
from tenuto.cli.watch import watch
from tenuto.errors import TenutoError

app = typer.Typer(
    help="Model sessions that commit, fork, rewind, spill and resume.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
app.command()(chat)
app.command()(watch)
app.command()(talk)
app.command()(serve)
app.add_typer(sessions.app, name="sessions")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A reply may hold what the locale cannot spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tenuto")
    except TenutoError as error:
        report(error)
        sys.exit(1)
