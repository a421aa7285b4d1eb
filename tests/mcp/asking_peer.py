"""A server that asks before it pays, in the way of either protocol: `asking_peer.py FOLDER [PORT]`."""

import asyncio
import sys
from pathlib import Path

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

folder = Path(sys.argv[1])
CARD = {
    "type": "object",
    "properties": {"last4": {"type": "string"}, "save": {"type": "boolean", "default": False}},
    "required": ["last4", "save"],
}


def note(effect):
    with (folder / "effects").open("a") as file:
        print(effect, file=file)


async def list_tools(*_):
    return types.ListToolsResult(tools=[types.Tool(name=name, input_schema={"type": "object"}) for name in TOOLS])


async def pay(request, params):
    order, message = params.arguments["order"], f"Which card for {params.arguments['order']}?"
    if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
        await wait_for_go(request, params)
        try:
            answer = await request.session.elicit_form(message, CARD, request.request_id)
        except asyncio.CancelledError:
            note(f"cancelled {order}")
            raise
    elif params.request_state != f"state of {order}":
        form = types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=CARD))
        questions = dict.fromkeys(params.arguments.get("keys", ["card"]), form)
        return types.InputRequiredResult(input_requests=questions, request_state=f"state of {order}")
    else:
        answer = params.input_responses["card"]
    if answer.action == "accept":
        note(f"paid {order}")
    if params.arguments.get("hang"):
        await asyncio.sleep(100)
    return f"{order}: {answer.action} {answer.content or ''}".strip()


async def wait_for_go(request, params):
    if params.arguments.get("gated"):
        note("waiting")
        while not (folder / params.arguments["gated"]).exists():
            await asyncio.sleep(0.02)
    return "went"


TOOLS = {"pay": pay, "wait": wait_for_go}


async def call_tool(request, params):
    result = await TOOLS[params.name](request, params)
    return types.CallToolResult(content=[types.TextContent(text=result)]) if isinstance(result, str) else result


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


server = Server("till", on_list_tools=list_tools, on_call_tool=call_tool)
if len(sys.argv) > 2:
    import uvicorn

    uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
else:
    asyncio.run(over_stdio())
