import json

import pytest

from perdure.mcp import load_servers
from perdure.types.errors import ConfigError

AS_WRITTEN = """// my servers
{
  "mcpServers": {
    /* "old": {"command": "gone"}, */
    "files": {
      "command": "npx",
      "args": ["-y", "café, ]", "~/notes", 8080, "${MISSING:-a}",],
      "env": {"TOKEN": "${env:DUMMY}", "DEBUG": true, "V": 1.10, "UNSET": null},
      "alwaysAllow": [],
    },
    "line": {"command": "uvx server --name 'two words'", "args": null},
    "off": {"command": "${MISSING}", "disabled": true},
    "remote": {"type": "streamable-http", "url": "http://127.0.0.1:1/a//b", "headers": {"A": "Bearer ${DUMMY}"}},
    "older": {"serverUrl": "http://127.0.0.1:1/sse"}, // the last
  },
}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "mcp.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return load_servers(tmp_path / "mcp.json")

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_file_as_people_write_it(load, encoding, monkeypatch, tmp_path):
    monkeypatch.setenv("DUMMY", "t")
    monkeypatch.setenv("HOME", str(tmp_path))
    servers = {server.name: server._endpoint for server in load(AS_WRITTEN.replace("\n", "\r\n").encode(encoding))}
    assert list(servers) == ["files", "line", "remote", "older"]
    assert servers["files"].words == ("npx", "-y", "café, ]", f"{tmp_path}/notes", "8080", "a")
    assert servers["files"].env == {"TOKEN": "t", "DEBUG": "true", "V": "1.10"}
    assert servers["line"].words == ("uvx", "server", "--name", "two words")
    assert vars(servers["remote"]) == {"url": "http://127.0.0.1:1/a//b", "headers": {"A": "Bearer t"}, "sse": False}
    assert servers["older"].sse


@pytest.mark.parametrize(
    ("written", "meant"),
    [("$DUMMY", "a$HOME"), ("{env:DUMMY}", "a$HOME"), ("$DUMMY:/bin", "a$HOME:/bin"), ("pa$$word", "pa$$word")],
)
def test_other_programs_variables(load, monkeypatch, written, meant):
    monkeypatch.setenv("DUMMY", "a$HOME")
    [server] = load({"one": {"command": "sh", "args": ["-c", "echo $DUMMY"], "env": {"KEY": written}}})
    assert server._endpoint.env == {"KEY": meant}
    assert server._endpoint.words[-1] == "echo $DUMMY"


ONE = {"one": {"command": "x"}}


@pytest.mark.parametrize("document", [{"servers": ONE, "inputs": []}, {"mcp": {"servers": ONE}}, ONE])
def test_other_programs_layouts(load, document):
    assert [server.name for server in load(document)] == ["one"]


def test_a_program_whose_path_has_a_space(load, tmp_path):
    (program := tmp_path / "my server").touch()
    assert load({"one": {"command": str(program), "args": "-a -b"}})[0]._endpoint.words == (str(program), "-a", "-b")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'/* a\nb */ {"mcpServers": {\n"a" {}}}', "line 3, column 5: not valid JSON"),
        (b"", "not valid JSON"),
        (b'"mcpServers": {}', 'not valid JSON: Extra data. Expected {"mcpServers"'),
        (b"[" * 100_000, "nested too deeply|not valid JSON"),
        (b"\0\1\2", "not a JSON text file"),
        ([], "names no MCP servers"),
        ({"mcpServers": {"a": "npx"}}, "server 'a': it must be an object"),
        ({"mcpServers": {"a": {"args": []}}}, 'neither a "command" nor a "url"'),
        ({"a": {"command": "x", "env": ["A=b"]}}, '"env" must be an object'),
        ({"a": {"command": "x", "args": [[]]}}, '"args" must hold text'),
        ({"a": {"command": "x", "env": {"K": "${input:key}"}}}, r'"env.K" uses \$\{input:key\}, which is not set'),
        ({"a": {"command": "x", "cwd": "absent"}}, "is not a folder"),
        ({"a": {"command": "x", "repeatable": "yes"}}, "true, false or a list"),
        ({"a": {"url": "localhost:1"}}, "must begin with http"),
        ({"a": {"url": "http://127.0.0.1:1", "type": "websocket"}}, "not one of stdio, http and sse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(load, content, said):
    with pytest.raises(ConfigError, match=said):
        load(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read the MCP file .*: No such file"):
        load_servers(tmp_path / "absent.json")
