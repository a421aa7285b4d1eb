import asyncio
from dataclasses import dataclass

import httpx
import pytest
from fastapi import FastAPI
from pydantic import BaseModel

from perdure.context import AgentContext
from perdure.outputs import ErrorOutputModel, TextOutputModel
from perdure.types.errors import ConfigError
from perdure.workspace import CoreBackendTool, LocalBackend, ReadFileTool, ShellTool, workspace_tools
from tests.workspace.conftest import fill


class MyInput(BaseModel):
    path: str


class MyTool(CoreBackendTool[MyInput, TextOutputModel]):
    def execute(self, inputs: MyInput) -> TextOutputModel:
        if inputs.path:
            return TextOutputModel(content="Done!")
        return ErrorOutputModel(error_type="ValidationError", message="Invalid input")


async def test_a_subclass_needs_only_execute(root):
    tool = MyTool(backend=LocalBackend(root))
    assert (tool.name, tool.description, tool.parameters["required"]) == ("my_tool", "My tool", ["path"])
    done = TextOutputModel(content="Done!")
    assert tool.execute(MyInput(path="a")) == tool.execute(inputs=MyInput(path="a")) == done
    assert tool.execute(path="a") == tool.execute(absolute_path="a") == done
    assert tool.execute(path="").message == "Invalid input"
    assert "path" in tool.execute(path=3).message
    assert await tool.run(AgentContext("run"), tool.validate({"path": "a"}).value) == done


async def test_subclasses_may_be_async_documented_or_derived(root):
    @dataclass
    class Name:
        name: str

    class HTTPGreeter(CoreBackendTool[Name, TextOutputModel]):
        """Greet someone."""

        async def execute(self, inputs):
            await asyncio.sleep(0)
            return TextOutputModel(content=inputs.name)

    class Shouting(ReadFileTool):
        def execute(self, inputs):
            return TextOutputModel(content=super().execute(inputs).content.upper())

    greeter = HTTPGreeter(root)
    assert (greeter.name, greeter.description) == ("http_greeter", "Greet someone.")
    assert (await greeter.run(AgentContext("run"), greeter.validate({"name": "Ada"}).value)).content == "Ada"
    fill(root, {"a.txt": "hi"})
    assert (Shouting.name, Shouting.description) == ("read_file", ReadFileTool.description)
    assert Shouting(root).execute(path="a.txt").content == "HI"


async def test_a_tool_behind_fastapi(root, backend, monkeypatch):
    monkeypatch.setenv("DISPLAY_MODE", "api")
    fill(root, {"hello.py": "print('hello')"})
    app = FastAPI()

    @app.post("/read")
    def read_file(path: str) -> dict:
        tool = ReadFileTool(backend=backend)
        result = tool.execute(absolute_path=path)
        return result.handle()

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        found = await client.post("/read", params={"path": str(root / "hello.py")})
        absent = await client.post("/read", params={"path": "absent.c"})
    assert found.json() == {"type": "code", "content": "print('hello')", "language": "python"}
    assert absent.json()["error_type"] == "FileNotFoundError"


async def test_what_is_repeatable_and_what_asks(backend):
    async def asking(tools):
        return [tool.name for tool in tools if await tool.needs_approval(AgentContext("run"), None)]

    reading = ["read_file", "list_directory", "glob", "grep"]
    assert [tool.name for tool in workspace_tools(backend) if tool.repeatable] == reading
    assert [tool.name for tool in workspace_tools(backend, read_only=True)] == reading
    assert await asking(workspace_tools(backend)) == ([] if backend.sandboxed else ["write_file", "edit_file", "shell"])
    assert await asking(workspace_tools(backend, approval=False)) == []
    assert await asking([ShellTool(backend, approval=True)]) == ["shell"]


def test_a_workspace_must_exist(root):
    with pytest.raises(ConfigError, match="is not a folder"):
        workspace_tools(root / "absent")
