"""Reading the `mcpServers` file that desktop apps and editors share."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from perdure.mcp.client import MCPServer, Tenant
from perdure.mcp.sdk import require_sdk
from perdure.mcp.sign_in import Auth
from perdure.types.errors import ConfigError
from perdure.workspace.standalone.text import decode

MAX_FILE_BYTES = 16 << 20
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")
_VARIABLE = re.compile(r"(?:\$\{(?:env:)?|\{env:)(?P<name>[^{}]+?)(?::-(?P<default>[^{}]*))?\}|\$(?P<bare>\w+)")
_SHAPE = 'Expected {"mcpServers": {"NAME": {"command": "..."}}}'
_SETTINGS_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo")  # a file in one speaks of the folder above
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_TRANSPORTS = {"", "stdio", "local", "remote", "http", "streamablehttp", "sse"}
_OAUTH_KEYS = ("clientId", "clientSecret", "issuer", "scopes", "scope", "grantType", "redirectUri", "callbackPort")


class RemoteEntry(NamedTuple):
    """A server that can sign in: it has a url, and no credentials in that or in an Authorization header."""

    name: str
    url: str
    oauth: dict[str, str]


AuthFor = Callable[[RemoteEntry], "Auth | None"]


def load_servers(
    path: str | os.PathLike[str], *, auth: Auth | None = None, tenant: Tenant | None = None
) -> list[MCPServer]:
    """The enabled servers of an `mcpServers` JSON file: `Agent(model, tools=load_servers("mcp.json"))`.

    None is started until an agent lists its tools, and none needs closing. A mistake in the file raises `ConfigError`.
    `auth` and `tenant` are given to each server that has a url and no Authorization header.
    """
    return read_servers(path, None if auth is None else lambda _: auth, tenant)


def read_servers(
    path: str | os.PathLike[str], auth_for: AuthFor | None, tenant: Tenant | None = None
) -> list[MCPServer]:
    require_sdk()
    file = Path(path).expanduser()
    folder = file.absolute().parent
    project = folder.parent if folder.name in _SETTINGS_FOLDERS else folder
    variables = {**os.environ, "workspaceFolder": str(project), "userHome": os.path.expanduser("~")}
    servers = []
    for name, entry in _entries(file).items():
        try:
            if not isinstance(entry, dict):
                raise ConfigError('it must be an object with a "command" or a "url".')
            if entry.get("disabled") not in (True, "true") and entry.get("enabled") not in (False, "false"):
                servers.append(_Entry(entry, variables).server(name, project, auth_for, tenant))
        except ValueError as error:
            raise ConfigError(f"{file}: server {name!r}: {error}") from None
    return servers


def _entries(file: Path) -> dict[str, Any]:
    document = _parse(file)
    if isinstance(document, dict):
        section = document["mcp"] if isinstance(document.get("mcp"), dict) else document
        for entries in (document.get("mcpServers"), section.get("servers"), section.get("mcp_servers")):
            if isinstance(entries, dict):
                return entries
        if any(isinstance(entry, dict) and entry.keys() & {"command", *_URL_KEYS} for entry in section.values()):
            return dict(section)
    raise ConfigError(f"{file} names no MCP servers. {_SHAPE}")


def _parse(file: Path) -> Any:
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the MCP file {file}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES or "\0" in (text := decode(data)):
        raise ConfigError(f"{file} is not a JSON text file of at most {MAX_FILE_BYTES >> 20} MB.")
    # Comments and trailing commas become spaces, so that an error's line and column stay true.
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        return json.loads(text, parse_int=str, parse_float=str)  # a number in args or env is passed as it was written
    except json.JSONDecodeError as error:
        place = f"{file}, line {error.lineno}, column {error.colno}"
        hint = "" if text.lstrip().startswith("{") else f" {_SHAPE}"
        raise ConfigError(f"{place}: not valid JSON: {error.msg}.{hint}") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply to be a list of MCP servers.") from None


class _Entry:
    """One server's settings. Keys that belong to other programs are ignored."""

    def __init__(self, entry: dict[str, Any], variables: dict[str, str]) -> None:
        self._entry = {key: value for key, value in entry.items() if value is not None}
        self._variables = variables

    def server(self, name: str, project: Path, auth_for: AuthFor | None, tenant: Tenant | None) -> MCPServer:
        entry = self._entry
        written = entry.get("type") or entry.get("transport") or entry.get("transportType") or ""
        if (kind := re.sub(r"[-_ ]", "", str(written).lower())) not in _TRANSPORTS:
            raise ConfigError(f"the type {written!r} is not one of stdio, http and sse.")
        if "envFile" in entry:
            raise ConfigError('"envFile" is not read. Export its variables, and name them in "env" as "${NAME}".')
        options: dict[str, Any] = {
            "name": name,
            "prefix": self._text(entry.get("prefix", ""), "prefix"),
            "include": self._which("includeTools", True),
            "exclude": self._which("excludeTools", self._which("disabledTools", False)),
            "repeatable": self._which("repeatable", False),
            "approval": self._which("approval", False),
            "resources": entry.get("resources") is True,
            "elicitation": entry.get("elicitation") is not False,
            "protocol": entry["protocol"] if entry.get("protocol") in ("modern", "legacy") else None,
        }
        url = next((self._text(entry[key], key).strip() for key in _URL_KEYS if entry.get(key)), None)
        if entry.get("command") and (not url or kind in ("", "stdio", "local")):
            cwd = project / os.path.expanduser(self._text(entry["cwd"], "cwd")) if entry.get("cwd") else None
            env = self._mapping("environment") | self._mapping("env")
            return MCPServer(*self._words("command", cwd), *self._words("args", cwd), env=env, cwd=cwd, **options)
        if not url:
            raise ConfigError('it has neither a "command" nor a "url".')
        sse = kind == "sse" or (kind in ("", "remote") and urlsplit(url).path.rstrip("/").endswith("/sse"))
        headers = self._mapping("headers")
        if "authorization" not in map(str.lower, headers) and not urlsplit(url).username:
            options["tenant"] = tenant
            if auth_for and entry.get("oauth") is not False:
                options["auth"] = auth_for(RemoteEntry(name, url, self._oauth()))
        return MCPServer(url=url, headers=headers, transport="sse" if sse else "http", **options)

    def _oauth(self) -> dict[str, str]:
        given = self._entry["oauth"] if isinstance(self._entry.get("oauth"), dict) else {}
        values = {key: " ".join(map(str, one)) if isinstance(one, list) else one for key, one in given.items()}
        return {key: self._text(values[key], f"oauth.{key}", bare=True) for key in _OAUTH_KEYS if values.get(key)}

    def _text(self, value: Any, key: str, *, bare: bool = False) -> str:
        """A value with its variables filled in. `$NAME` counts only if `bare` and set: it may be part of a password."""

        def expand(match: re.Match[str]) -> str:
            name, default = match["name"], match["default"]
            if name is None:
                return self._variables.get(match["bare"], match[0]) if bare else match[0]
            if default is not None:
                return self._variables.get(name) or default
            if name not in self._variables:
                remedy = "Set it" if name.isidentifier() else "Name an environment variable instead, as in ${API_KEY}"
                raise ConfigError(f'"{key}" uses {match[0]}, which is not set in the environment. {remedy}.')
            return self._variables[name]

        if isinstance(value, bool):
            return json.dumps(value)
        if not isinstance(value, str):
            raise ConfigError(f'"{key}" must hold text.')
        return _VARIABLE.sub(expand, value)

    def _words(self, key: str, cwd: Path | None) -> list[str]:
        value = self._entry.get(key, [])
        if isinstance(value, str):  # a whole command line, unless it is one program with a space in its path
            whole = os.path.expanduser(self._text(value, key).strip())
            is_program = key == "command" and (shutil.which(whole) or os.path.isfile(os.path.join(cwd or "", whole)))
            value = [value.strip()] if is_program or os.name != "posix" else shlex.split(value)
        if not isinstance(value, list):
            raise ConfigError(f'"{key}" must be a list of strings.')
        return [os.path.expanduser(self._text(word, key)) for word in value]

    def _mapping(self, key: str) -> dict[str, str]:
        if not isinstance(mapping := self._entry.get(key) or {}, dict):
            raise ConfigError(f'"{key}" must be an object, such as {{"NAME": "value"}}.')
        given = {name: value for name, value in mapping.items() if value is not None}
        return {name: self._text(value, f"{key}.{name}", bare=True) for name, value in given.items()}

    def _which(self, key: str, default: bool | list[str]) -> bool | list[str]:
        value = self._entry.get(key, default)
        if isinstance(value, bool) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            return value
        raise ConfigError(f'"{key}" must be true, false or a list of tool names.')
