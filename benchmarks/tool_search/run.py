"""How often ToolSearch finds the right tool among those of eleven public MCP servers.

    python benchmarks/tool_search/run.py FOLDER

The servers are installed in FOLDER, unless they are there already. They are only asked for their lists of tools.
"""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from perdure.mcp import MCPServer
from perdure.toolsets.tool_search import RESULTS, ranked

NPM = [
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "@modelcontextprotocol/server-github@2025.4.8",
    "@modelcontextprotocol/server-gitlab@2025.4.25",
    "@modelcontextprotocol/server-google-maps@0.6.2",
    "@modelcontextprotocol/server-memory@2026.8.31",
    "@modelcontextprotocol/server-slack@2025.4.25",
    "@notionhq/notion-mcp-server@2.5.2",
    "@playwright/mcp@0.0.86",
]
PYPI = {
    "reference": ["mcp-server-git==2026.10.19", "mcp-server-time==2026.10.19"],
    "excel": ["excel-mcp-server==2.2.2"],
}
NODE = "node_modules/.bin"
SERVERS = [  # each with the prefix that its tools need, to be told from the others'
    ("github_", f"{NODE}/mcp-server-github"),
    ("gitlab_", f"{NODE}/mcp-server-gitlab"),
    ("", f"{NODE}/mcp-server-google-maps"),
    ("memory_", f"{NODE}/mcp-server-memory"),
    ("", f"{NODE}/mcp-server-slack"),
    ("filesystem_", f"{NODE}/mcp-server-filesystem ."),
    ("notion_", f"{NODE}/notion-mcp-server"),
    ("", f"{NODE}/playwright-mcp"),
    ("", "reference/bin/mcp-server-git"),
    ("time_", "reference/bin/mcp-server-time"),
    ("excel_", "excel/bin/excel-mcp-server stdio"),
]
KEYS = dict.fromkeys(
    ["GITLAB_PERSONAL_ACCESS_TOKEN", "SLACK_BOT_TOKEN", "SLACK_TEAM_ID", "GOOGLE_MAPS_API_KEY"], "dummy"
)


def install(folder):
    folder.mkdir(exist_ok=True)
    if not (folder / NODE).exists():
        subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", folder, *NPM], check=True)
    for name, packages in PYPI.items():
        if not (folder / name).exists():
            subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
            subprocess.run([folder / name / "bin/pip", "install", "-q", *packages], check=True)


async def catalogue(folder):
    tools = []
    for prefix, line in SERVERS:
        command, *words = line.split()
        async with MCPServer(folder / command, *words, cwd=folder, env=KEYS, prefix=prefix) as server:
            tools += await server.list_tools()
    return tools


def report(tools):
    lines = Path(__file__).with_name("queries.txt").read_text().splitlines()
    cases = [[part.strip() for part in line.split("|")] for line in lines if not line.startswith("#")]
    unknown = {name for wanted, *_ in cases for name in wanted.split()} - {tool.name for tool in tools}
    assert not unknown, unknown
    print(f"{len(tools)} tools, {len(msgspec.json.encode([tool.spec for tool in tools])):,} bytes in a request")
    for column, kind in enumerate(["keywords", "a person's words"], 1):
        first = among = 0
        started = time.perf_counter()
        for case in cases:
            hits = [tool.name in case[0].split() for tool in ranked(tools, case[column])[:RESULTS]]
            first, among = first + any(hits[:1]), among + any(hits)
            if not any(hits):
                print(f"  missed: {case[column]}")
        each = (time.perf_counter() - started) / len(cases) * 1000
        print(f"{kind}: of {len(cases)}, {first} first and {among} among {RESULTS}; {each:.0f} ms a search")


if __name__ == "__main__":
    install(folder := Path(sys.argv[1]).resolve())
    report(asyncio.run(catalogue(folder)))
