"""The commands that set an agent to work."""

from typing import Annotated

from typer import Argument, Option

from perdure.cli import options as o


def run(
    task: Annotated[
        str | None,
        Argument(metavar="TASK", help="What to do, or a workflow's arguments as JSON. Piped input is added to it."),
    ] = None,
    model: o.ModelName = None,
    base_url: o.BaseUrl = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    session: o.SessionOption = None,
    latest: o.Continue = False,
    store: o.StoreUrl = None,
    workspace: o.Workspace = None,
    files: o.Files = None,
    mcp: o.McpFile = None,
    sandbox: o.Sandbox = False,
    yes: o.Yes = False,
    as_json: o.AsJson = False,
) -> int:
    """Do one task. The answer goes to stdout, and progress to stderr."""
    import asyncio

    from perdure.cli.inputs import gather, require_task
    from perdure.cli.launch import Launch
    from perdure.cli.oneshot import run_once
    from perdure.cli.opened_session import Request

    launch = Launch(
        agent=agent, deps=deps, model=model, base_url=base_url, workspace=workspace, mcp=mcp, sandbox=sandbox
    )
    request = Request(launch=launch, store=store, session_id=session, yes=yes, latest=latest)
    prompt = gather(task, files or ())
    if not (agent or session or latest):  # otherwise it may be a workflow that takes no arguments
        require_task(prompt)
    return asyncio.run(run_once(request, prompt, as_json=as_json))


def chat(
    task: Annotated[str | None, Argument(metavar="MESSAGE", help="A first message.")] = None,
    model: o.ModelName = None,
    base_url: o.BaseUrl = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    session: o.SessionOption = None,
    latest: o.Continue = False,
    store: o.StoreUrl = None,
    workspace: o.Workspace = None,
    files: o.Files = None,
    mcp: o.McpFile = None,
    sandbox: o.Sandbox = False,
    yes: o.Yes = False,
) -> int:
    """Talk with an agent, and steer it while it works."""
    import asyncio

    from perdure.cli.chat import open_chat
    from perdure.cli.inputs import attachment
    from perdure.cli.launch import Launch
    from perdure.cli.opened_session import Request

    launch = Launch(
        agent=agent, deps=deps, model=model, base_url=base_url, workspace=workspace, mcp=mcp, sandbox=sandbox
    )
    request = Request(launch=launch, store=store, session_id=session, yes=yes, latest=latest)
    return asyncio.run(open_chat(request, task, [attachment(path) for path in files or ()]))


def resume(
    session: o.SessionId,
    model: o.ModelName = None,
    base_url: o.BaseUrl = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    store: o.StoreUrl = None,
    workspace: o.Workspace = None,
    mcp: o.McpFile = None,
    sandbox: o.Sandbox = False,
    yes: o.Yes = False,
    as_json: o.AsJson = False,
) -> int:
    """Go on after a pause, a wait, a crash, a failure or a stop.

    A session that `run` or `chat` made remembers its options, all but --yes.
    """
    import asyncio

    from perdure.cli.launch import Launch
    from perdure.cli.oneshot import run_once
    from perdure.cli.opened_session import Request

    launch = Launch(
        agent=agent, deps=deps, model=model, base_url=base_url, workspace=workspace, mcp=mcp, sandbox=sandbox
    )
    request = Request(launch=launch, store=store, session_id=session, yes=yes, must_exist=True)
    return asyncio.run(run_once(request, None, as_json=as_json))


def mcp(
    agent: Annotated[str, Option("--agent", "-a", metavar="MODULE:NAME", help="The Agent to offer.")],
    description: Annotated[
        str | None, Option(metavar="TEXT", help="Tells the client's model what the agent is good for.")
    ] = None,
    store: o.StoreUrl = None,
    yes: o.Yes = False,
) -> None:
    """Offer an agent to an MCP client, on stdin and stdout."""
    import asyncio

    from perdure import Runtime
    from perdure.cli.loading import load_agent, store_url
    from perdure.mcp import serve_stdio

    offered = load_agent(agent)

    async def serve() -> None:
        async with Runtime(store_url(store)) as runtime:
            await serve_stdio(offered, runtime, description=description, approve=(lambda _: True) if yes else None)

    asyncio.run(serve())
