"""Every Python block of the manual runs, its whole programs print what it shows, and its links lead somewhere."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.chat_server import call
from tests.support.needs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/**/*.md")])
BLOCK = re.compile(r"^```python( no-run)?\n(.*?)^```", re.MULTILINE | re.DOTALL)
IN_WHOLE_FILES = [ROOT / "README.md", ROOT / "docs/tutorial.md"]
IN_BLOCKS = [page for page in PAGES if BLOCK.search(page.read_text()) and page not in IN_WHOLE_FILES]
RUNNER = """
import ast, asyncio, json, sys, types

page = sys.modules["page"] = types.ModuleType("page")
with asyncio.Runner() as runner:
    for name, source, runs in json.load(sys.stdin):
        code = compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if runs and (awaited := eval(code, vars(page))):
            runner.run(awaited)
"""


def name_of(page):
    return str(page.relative_to(ROOT))


def sample(schema, whole):
    if "$ref" in schema:
        return sample(whole["$defs"][schema["$ref"].rpartition("/")[2]], whole)
    if "enum" in schema or "anyOf" in schema:
        return schema["enum"][0] if "enum" in schema else sample(schema["anyOf"][0], whole)
    if schema.get("type") == "object":
        return {name: sample(schema["properties"][name], whole) for name in schema.get("required", ())}
    return {"string": "A17", "integer": 1, "number": 1, "boolean": True, "array": []}.get(schema.get("type"))


def obliging(body):
    """Calls a tool if the prompt names it, and otherwise answers in the shape that is asked for."""
    last, tools = body["messages"][-1], {one["function"]["name"]: one["function"] for one in body.get("tools", ())}
    named = re.findall(r"\w+", str(last["content"])) if last["role"] == "user" else []
    if name := next((word for word in [*named, "final_answer"] if word in tools), None):
        return call(name, **sample(tools[name]["parameters"], tools[name]["parameters"]))
    if schema := body.get("response_format", {}).get("json_schema", {}).get("schema"):
        return json.dumps(sample(schema, schema))
    return "Here is an answer."


@pytest.mark.parametrize("page", IN_BLOCKS, ids=name_of)
def test_the_code_runs(page, serve, tmp_path):
    text, server = page.read_text(), serve(obliging)
    blocks = [
        (str(page), "\n" * text.count("\n", 0, found.start(2)) + found[2], not found[1])
        for found in BLOCK.finditer(text)
    ]
    elsewhere = dict.fromkeys(["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"], server.url)
    done = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(blocks),
        env=os.environ | server.environment | elsewhere,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", IN_WHOLE_FILES, ids=name_of)
def test_the_programs_print_what_is_shown(page, tmp_path, private_data_folder):
    """Each block is saved under the name on its first line, and the console's commands are typed into one shell."""
    text, script, expected = page.read_text(), [], []
    for _, source in BLOCK.findall(text):
        (tmp_path / re.match(r"# (\w+\.py)\n", source)[1]).write_text(source)
    for console in re.findall(r"(?ms)^```console\n(.*?)^```", text):
        for command, output in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", console):
            status = re.search(r"# exits with (\d+)", command)
            script += [command, 'echo "status $?"']
            expected += [*output.splitlines(), f"status {status[1] if status else 0}"]
    with subprocess.Popen(
        ["bash", "-c", "\n".join([*script, "wait"])],
        env=os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed, _ = shell.communicate(timeout=180)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert expected and printed.splitlines() == expected


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
