"""The official clients of AG-UI and the Vercel AI SDK, in one Node process."""

import json
import os
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from perdure import Flow, workflow
from tests.server.conftest import refund
from tests.support.needs import ROOT, missing, program

TOOLS = ROOT / ".venv-tools"
LOCATE = {"description": "Where the user is.", "parameters": {"type": "object", "properties": {"exact": {}}}}


class ClientError(Exception):
    pass


@pytest.fixture(scope="module")
def js():
    """`js(code, name=value)` runs the body of an async function there, and gives what it returns."""
    modules = [TOOLS / name / "node_modules" for name in ("ag-ui", "ai-sdk")]
    if not all(folder.exists() for folder in modules):
        missing("run scripts/install-agui-client and scripts/install-ai-sdk")
    node = TOOLS / "node/bin/node"
    command = [node if node.exists() else program("node"), Path(__file__).with_name("clients.cjs")]
    environment = os.environ | {"NODE_PATH": os.pathsep.join(map(str, modules))}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def js(code, **values):
            print(json.dumps({"code": code, "values": values}), file=process.stdin, flush=True)
            outcome = json.loads(process.stdout.readline())
            if "error" in outcome:
                raise ClientError(outcome["error"])
            assert not outcome["warnings"]
            return outcome.get("value")

        yield js
        process.kill()


def read(model):
    """What the model was last sent, less its instructions."""
    return [one.get("content") for one in model.requests[-1]["messages"] if one["role"] != "system"]


@workflow
async def claim(flow: Flow, order: str) -> str:
    """Settle a claim."""
    cents = await flow.ask("How much?", int, timeout=timedelta(days=1))
    return f"{await flow.call(refund, order)} for {cents}"


@workflow(approval=True)
async def remind(flow: Flow, seconds: float) -> str:
    """Remind the user later."""
    await flow.sleep(seconds)
    return "It is time."
