"""The list of commands, and the one place where an error becomes a line and an exit status."""

import logging
import os
import re
import sys
from typing import Annotated, NoReturn

import typer

from perdure.cli import login, managing, operating, running, serve, streams, worker
from perdure.cli.options import Exit
from perdure.types.errors import ConfigError, describe

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(running.run)
app.command()(running.chat)
app.command()(running.resume)
app.command()(managing.sessions)
app.command()(managing.show)
app.command()(managing.approve)
app.command()(managing.deny)
app.command()(managing.waits)
app.command()(managing.answer)
app.command()(managing.signal)
app.command()(managing.stop)
app.command()(managing.fork)
app.command()(managing.export)
app.command("import")(managing.import_)
app.command()(managing.delete)
app.command()(operating.runs)
app.command()(operating.settle)
app.command()(operating.usage)
app.command()(operating.purge)
app.command()(running.mcp)
app.command()(login.login)
app.command()(login.logout)
app.command()(serve.serve)
app.command()(worker.worker)


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Run LLM agents that survive crashes and wait for people.

    Exit status: 0 finished, 1 failed, 2 wrong usage, 3 paused for a person, 4 waiting for a timer or a signal,
    130 interrupted.
    """
    if version:
        from importlib.metadata import version as version_of

        streams.out.write(f"perdure {version_of('perdure')}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        streams.err.write(context.get_help() + "\n")
        raise typer.Exit(Exit.USAGE)


def main() -> NoReturn:
    """A command returns its exit status, or None for 0. With PERDURE_DEBUG set, an error keeps its traceback."""
    streams.prepare()
    if is_debugging := bool(os.environ.get("PERDURE_DEBUG")):
        logging.basicConfig(level=logging.INFO)
    try:
        status = typer.main.get_command(app).main(prog_name="perdure", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = Exit.INTERRUPTED
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "perdure")
        problem = error.format_message().rstrip(".")
        if re.match(r"No such option: -[^-a-zA-Z]", problem):  # as in -5, or a task that starts as a list does
            problem += ". If it is a value, give the options first, then --, and then the value"
        streams.complain(f"{problem}. See `{command} --help`.")
        status = Exit.USAGE
    except Exception as error:
        if is_debugging:
            raise
        streams.complain(describe(error))
        status = Exit.USAGE if isinstance(error, ConfigError) else Exit.FAILED
    sys.exit(int(status or 0))
