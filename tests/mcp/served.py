"""An agent behind `serve_stdio`: `served.py FOLDER [typed | yes | asking | background]`.

Its model is at OPENAI_BASE_URL.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from perdure import Agent, Flow, Runtime, background, workflow
from perdure.mcp import MCPServer, serve_stdio
from perdure.workspace import workspace_tools


class Count(BaseModel):
    files: int


def noisy() -> str:
    """Uses the standard streams, as careless tools do."""
    print("printed")
    subprocess.run("echo echoed; cat", shell=True, check=True)
    return "quiet now"


@workflow
async def survey(flow: Flow) -> str:
    """Asks for each shape of answer."""
    return repr([await flow.ask("Sure?", bool), await flow.ask("Count?", Count), await flow.ask("Which?", list[int])])


@workflow
async def remind(flow: Flow) -> None:
    """Waits for a day."""
    await flow.sleep(86_400)


async def main(folder, mode=""):
    tools = [*workspace_tools(folder), noisy]
    if mode == "asking":
        tools += [survey, MCPServer(sys.executable, Path(__file__).with_name("asking_peer.py"), folder)]
    if mode == "background":
        tools += [background(survey), background(remind)]
    agent = Agent("openai-chat:test-model", name="code helper", tools=tools, output=Count if mode == "typed" else str)
    async with Runtime(f"sqlite:///{folder}/sessions.db") as runtime:
        await serve_stdio(agent, runtime, approve=(lambda call: True) if mode == "yes" else None)


asyncio.run(main(*sys.argv[1:]))
