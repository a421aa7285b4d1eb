"""What is exported is promised, so it changes only on purpose. To record it: python -m tests.test_public_api"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from enum import Enum
from pathlib import Path

from tests.support.needs import ROOT

RECORD = Path(__file__).with_name("public_api.txt")
PUBLIC = ("", ".cluster", ".events", ".mcp", ".models", ".outputs", ".server", ".testing", ".toolsets", ".workspace")
MADE_BY_PERDURE = {"Flow", "Projection", "Run", "Session", "Snapshot", "Wait", "Workflow"}
# Members that the manual does not describe, and that perdure's own modules share.
INTERNAL = {
    "internal",
    "native_output_models",
    "presets",
    "protocol_media",
    "route",
    "service",
    "takes",
    "asks_questions",
    "writer",
}
INTERNAL |= {"after_crash", "again_for", "counted", "has_deps"}
INTERNAL |= {
    "api",
    "clears_error",
    "continuation",
    "counters",
    "has_cuts",
    "overhead",
    "replaces_through",
    "tool_version",
    "uncut",
}


def parameters(function):
    shown = []
    for one in inspect.signature(function).parameters.values():
        if unpacked := re.search(r"(?:Unpack\[|^\*(?:<class ')?)(?:[\w.]+\.)?(\w+)", str(one.annotation)):
            options = function.__globals__[unpacked[1]].__optional_keys__
            shown += [inspect.Parameter(name, one.KEYWORD_ONLY, default=...) for name in sorted(options)]
            continue
        is_plain = one.default is one.empty or isinstance(one.default, str | int | float | None)
        shown.append(one.replace(annotation=one.empty, default=one.default if is_plain else ...))
    return str(inspect.Signature([one for one in shown if one.name != "self"])).replace("Ellipsis", "…")


def members(kind):
    fields = getattr(kind, "__struct_fields__", None) or getattr(kind, "model_fields", None)
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    found = dict.fromkeys(kind.__members__ if issubclass(kind, Enum) else fields or (), "")
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("perdure"):
            for name in vars(owner):
                if name == "__init__" or not name.startswith(("_", "model_")):
                    member = inspect.getattr_static(kind, name)
                    is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
                    found[name] = parameters(getattr(kind, name)) if is_method else ""
    if kind.__name__ in MADE_BY_PERDURE or getattr(kind, "_is_protocol", False):
        found.pop("__init__", None)
    return sorted(name + found[name] for name in found.keys() - INTERNAL if name == "__init__" or name[0] != "_")


def described():
    for module in (importlib.import_module(f"perdure{suffix}") for suffix in PUBLIC):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{parameters(value) if inspect.isfunction(value) else ''}"
            if inspect.isclass(value):
                yield from (f"    .{member}" for member in members(value))


def test_the_public_api_is_as_recorded():
    assert list(described()) == RECORD.read_text(encoding="utf-8").splitlines()


def test_the_manual_names_every_export():
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    names = (name for suffix in PUBLIC for name in importlib.import_module(f"perdure{suffix}").__all__)
    assert [name for name in names if name not in manual] == []


def test_a_type_checker_follows_outputs_and_deps():
    program = """
from typing import assert_type
from perdure import Agent, AgentContext, Runtime, tool

@tool(repeatable=True)
async def count(ctx: AgentContext[bytes], word: str) -> int:
    return len(word)

def instructions(ctx: AgentContext[bytes]) -> str:
    return ctx.deps.decode()

async def main() -> None:
    assert_type(Agent("a:b").run_sync("").value, str)
    agent = Agent("a:b", instructions=instructions, tools=[count], output=list[int])
    assert_type((await agent.run("", deps=b"")).value, list[int])
    session = await Runtime().session(agent, deps=b"")
    assert_type((await (await session.send("")).output()).value, list[int])
    assert_type(await session.call(count, {"word": ""}, key=""), int)
    await agent.run("", deps=3)  # type: ignore[arg-type]
"""
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "-c", program, "--config-file="],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    RECORD.write_text("\n".join(described()) + "\n", encoding="utf-8")
