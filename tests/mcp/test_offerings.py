"""What a server offers beside plain tools, and the odd ways in which it may list and answer."""

import sys

import pytest
from aiohttp import web

from perdure import Agent, MediaPart, ToolError
from perdure.mcp import MCPServer
from perdure.testing import ScriptedModel
from perdure.testing import call as scripted_call
from perdure.types.errors import UnknownOutcomeError
from tests.mcp.conftest import PEER, call, listening, reference, tools_of
from tests.mcp.wire_server import WireServer
from tests.workspace.processes import eventually


def page(name, cursor=None):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}}], "nextCursor": cursor}


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: page("a", ""), "": page("b", "2"), "2": page("c")}, "abc"),
        ({None: page("a", "2"), "2": page("b", ""), "": page("a", "2")}, "ab"),
        ({None: page("a", "")}, "a"),
    ],
    ids=["goes on", "starts again", "is refused"],
)
async def test_an_empty_cursor(pages, names):
    wire = WireServer(tools_list=lambda params, user: pages.get(params.get("cursor")))
    async with wire.running(), MCPServer(url=wire.url) as server:
        assert "".join(tool.name for tool in await server.list_tools()) == names


@pytest.mark.parametrize(
    ("texts", "structured", "shown"),
    [
        (["Found one."], {"id": 7}, 'Found one.\n{"id":7}'),
        (['{ "id": 7 }'], {"id": 7}, '{ "id": 7 }'),
        (["seven"], {"result": "seven"}, "seven"),
        (["7", "8"], {"result": [7, 8]}, "7\n8"),
        (["7"], {"result": [7, 8]}, '7\n{"result":[7,8]}'),
        ([], {"id": 7}, '{"id":7}'),
    ],
)
async def test_structured_content_reaches_the_model_once(texts, structured, shown):
    result = {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": structured}
    model = ScriptedModel(scripted_call("whoami"), "Done.")
    async with WireServer(tools_call=lambda *_: result).running() as wire, MCPServer(url=wire.url) as server:
        await Agent(model, tools=[server]).run("Look")
    assert model.requests[1].messages[-1].tool_results[0].content.replace("\n\n", "\n") == shown


async def test_a_call_whose_answer_cannot_be_resumed_is_not_taken_for_unsent():
    calls = []

    def start_and_go_down(params, user):
        calls.append(params)
        for site in wire.runner.sites:
            site._server.close()
        headers = {"Content-Type": "text/event-stream", "Connection": "close"}
        return web.Response(body=b"id: 1\nretry: 10\ndata:\n\n", headers=headers)

    async with WireServer(tools_call=start_and_go_down).running() as wire, MCPServer(url=wire.url) as server:
        with pytest.raises(UnknownOutcomeError):
            await call((await tools_of(server))["whoami"])
    assert len(calls) == 1


async def test_everything_else():
    async with MCPServer(reference("everything"), resources=True, prefix="all_") as server:
        tools = await tools_of(server)
        assert "all_simulate-research-query" not in tools  # it runs only as a task
        assert "json-schema.org" in tools["all_echo"].parameters["$schema"]

        uri = (await server.list_resources())[0].uri
        assert "architecture" in (await server.read_resource(uri)).content.lower()
        with pytest.raises(ToolError, match="did not read 'demo://nothing'"):
            await server.read_resource("demo://nothing")

        assert "args-prompt" in [prompt.name for prompt in await server.list_prompts()]
        prompt = await server.get_prompt("args-prompt", {"city": "Oslo"})
        model = ScriptedModel([scripted_call("all_list_resources"), scripted_call("all_read_resource", uri=uri)], "Ok.")
        output = await Agent(model, instructions=server.instructions, tools=[server]).run(prompt)
        listed, read = (str(used.output) for used in output.tools_used)
        assert uri in listed and "{resourceId}" in listed and "architecture" in read.lower()
        assert "Oslo" in model.requests[0].messages[0].text
        assert "Everything Server" in model.requests[0].instructions


async def test_a_prompt_with_a_picture_and_an_example():
    picture = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}
    said = [("user", picture), ("assistant", {"type": "text", "text": "A cat."})]
    prompt = {"messages": [{"role": role, "content": content} for role, content in said]}
    async with WireServer(prompts_get=lambda *_: prompt).running() as wire, MCPServer(url=wire.url) as server:
        image, text = (await server.get_prompt("describe")).to_message().parts
        assert await server.list_prompts() == await server.list_resources() == []
    assert (type(image), image.media_type, text.text) == (MediaPart, "image/png", "Assistant: A cat.")


@pytest.mark.parametrize("protocol", ["legacy", "modern"])
async def test_a_change_of_tools_is_heard(tmp_path, port, protocol):
    command = [sys.executable, PEER, tmp_path, str(port)]
    async with listening(command, port), MCPServer(url=f"http://127.0.0.1:{port}/mcp", protocol=protocol) as server:
        tools = await tools_of(server)
        await eventually(lambda: server.revision or protocol == "legacy")  # it has subscribed
        before = server.revision
        await call(tools["unlock"])
        await eventually(lambda: server.revision > before)
        assert "unlocked" in await tools_of(server)


async def test_a_new_tool_is_offered_in_the_same_run(peer):
    model = ScriptedModel(scripted_call("unlock"), scripted_call("unlocked"), "Done.")
    async with peer() as server:
        await Agent(model, tools=[server]).run("Go")
    assert model.requests[2].messages[-1].tool_results[0].content == "here"
