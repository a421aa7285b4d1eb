"""The options and exit statuses that commands share."""

from enum import IntEnum
from typing import Annotated

from typer import Argument, Option


class Exit(IntEnum):
    FINISHED = 0
    FAILED = 1
    USAGE = 2
    PAUSED = 3
    WAITING = 4
    INTERRUPTED = 130


SessionId = Annotated[str, Argument(metavar="SESSION", help="A session's id, as `perdure sessions` lists it.")]
StoreUrl = Annotated[
    str | None,
    Option(
        "--store",
        metavar="URL",
        help="FILE.db, sqlite:///FILE or postgresql://HOST/DATABASE. Default: PERDURE_STORE, else your data folder.",
    ),
]
AgentName = Annotated[str | None, Option("--agent", "-a", metavar="MODULE:NAME", help="Your own Agent or workflow.")]
ModelName = Annotated[
    str | None,
    Option("--model", "-m", metavar="PROVIDER:NAME", help="Default: PERDURE_MODEL, else a small local model."),
]
BaseUrl = Annotated[str | None, Option("--base-url", metavar="URL", help="The address of the model's server.")]
Workspace = Annotated[
    str | None, Option("--workspace", "-w", metavar="DIR", help="The folder to work in. Default: the current one.")
]
SessionOption = Annotated[
    str | None, Option("--session", "-s", metavar="ID", help="Add to this session, or create it under this id.")
]
Continue = Annotated[bool, Option("--continue", "-c", help="Add to the workspace's latest session.")]
Files = Annotated[
    list[str] | None,
    Option("--file", "-f", metavar="PATH", help="Attach text, an image, a PDF or audio. May be repeated."),
]
Yes = Annotated[
    bool, Option("--yes", "-y", help="Approve every call, except a repeat of one whose outcome is unknown.")
]
Sandbox = Annotated[
    bool, Option("--sandbox", help="Confine commands to the workspace, with no network. They then need no approval.")
]
McpFile = Annotated[
    str | None, Option("--mcp", metavar="FILE", help="Add the tools of the servers in an mcpServers JSON file.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]
Deps = Annotated[
    str | None, Option("--deps", metavar="MODULE:NAME", help="A function of a session's id and metadata, for its deps.")
]
Schedules = Annotated[
    list[str] | None, Option("--schedule", metavar="MODULE:NAME", help="A Schedule, or a list. May be repeated.")
]
Budgets = Annotated[
    list[str] | None, Option("--budget", metavar="MODULE:NAME", help="A Budget, or a list. May be repeated.")
]
