"""`perdure login` and `perdure logout`."""

from typing import Annotated

from typer import Argument, Option

File = Annotated[str, Option("--mcp", metavar="FILE", help="The mcpServers JSON file that names the server.")]
Server = Annotated[str | None, Argument(metavar="SERVER", help="Its name there. Not needed if there is only one.")]


def login(file: File, server: Server = None) -> None:
    """Sign in to an MCP server, in the browser."""
    import asyncio

    from perdure.cli.sign_in import log_in

    asyncio.run(log_in(file, server))


def logout(file: File, server: Server = None) -> None:
    """Revoke and delete the tokens for an MCP server."""
    import asyncio

    from perdure.cli.sign_in import log_out

    asyncio.run(log_out(file, server))
