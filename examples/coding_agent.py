"""A coding agent whose commands are confined to one folder. It needs Linux and bubblewrap.

    python examples/coding_agent.py MODEL FOLDER "Make the tests pass"

MODEL is a model string, such as anthropic:NAME or ollama:NAME.
"""

import argparse
import asyncio
import sys

from perdure import Agent, AgentError, Limits
from perdure.events import ModelReplied, ToolFinished, ToolStarted
from perdure.outputs import TextOutputModel
from perdure.workspace import SandboxBackend, workspace_tools

INSTRUCTIONS = """You work in a software project. Read before you edit, and make the smallest change that does the task.
Run the tests before you finish, and then say what you changed."""


async def work(model: str, folder: str, task: str) -> None:
    tools = workspace_tools(SandboxBackend(folder))
    agent = Agent(model, name="coder", instructions=INSTRUCTIONS, tools=tools, limits=Limits(max_turns=50))
    async for event in agent.stream(task):
        # handle() prints in colour, and never lets a file or a model send escape codes to the terminal.
        match event.data:
            case ToolStarted(name=name, arguments=arguments):
                TextOutputModel(content=f"\n> {name} {next(iter(arguments.values()), '')}").handle()
            case ToolFinished() as result if result.is_error or result.name in ("edit_file", "shell"):
                result.output.handle()
            case ModelReplied(message=message) if message.text:
                TextOutputModel(content=f"\n{message.text}").handle()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "folder", "task"):
        parser.add_argument(name)
    try:
        asyncio.run(work(**vars(parser.parse_args())))
    except AgentError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
