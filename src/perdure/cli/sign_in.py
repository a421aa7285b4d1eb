"""Signing in to the servers of an MCP file. Tokens are kept in the user's data folder."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING, Any

from perdure.cli.loading import data_folder
from perdure.cli.streams import tell
from perdure.mcp import MCPServer
from perdure.mcp.config import RemoteEntry, read_servers
from perdure.mcp.sign_in import describe_refusal
from perdure.types.errors import AgentError, ConfigError

if TYPE_CHECKING:
    from mcp.client.oauth import Challenge, ServerSettings, UserAuth


def signed_in_servers(path: str) -> list[MCPServer]:
    """A run never opens a browser: a server that wants a sign-in fails it, and names the command."""
    return read_servers(path, lambda entry: _auth(path, entry))


async def log_in(path: str, name: str | None) -> None:
    entry, auth = _chosen(path, name)
    import httpx2
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError, authorize_in_browser

    try:
        if entry.oauth.get("clientId") and not entry.oauth.get("issuer"):
            issuer = (await auth.discover()).authorization_server.issuer
            raise ConfigError(f'If your client is registered with {issuer}, add that to "oauth" as "issuer".')
        if (await auth.get_settings()).grant:
            await auth.refresh()
        else:
            await authorize_in_browser(auth)
    except PreRegistrationRequiredError as error:
        raise ConfigError(
            f"{error.issuer} takes only clients that are registered with it. Register one, and add its "
            f'"clientId", "issuer" and "redirectUri" to the "oauth" of {entry.name!r} in {path}.'
        ) from None
    except (OAuthError, httpx2.HTTPError) as error:
        reason = describe_refusal(error) if isinstance(error, OAuthError) else type(error).__name__
        raise AgentError(f"Signing in to {entry.name} failed: {reason}.") from None
    tell(f"Signed in to {entry.name}.")


async def log_out(path: str, name: str | None) -> None:
    entry, auth = _chosen(path, name)
    if (await auth.status()).state == "not_authorized":
        tell(f"You were not signed in to {entry.name}.")
    elif await auth.delete_tokens():
        tell(f"Signed out of {entry.name}.")
    else:
        tell(f"Deleted the tokens for {entry.name}. Its server did not revoke them, so they last until they expire.")


def _chosen(path: str, name: str | None) -> tuple[RemoteEntry, UserAuth]:
    entries: dict[str, RemoteEntry] = {}
    read_servers(path, lambda entry: entries.update({entry.name: entry}))
    if not entries:
        raise ConfigError(f'No server in {path} can sign in. That takes a "url", and no "Authorization" header.')
    if name is None and len(entries) == 1:
        [name] = entries
    if name not in entries:
        raise ConfigError(f"Name one of the servers in {path} that can sign in: {', '.join(entries)}")
    return entries[name], _auth(path, entries[name])


def _auth(path: str, entry: RemoteEntry) -> UserAuth:
    from mcp.client.oauth import FileOAuthStore, OAuthApp, OAuthError

    async def name_the_command(auth: UserAuth, challenge: Challenge | None) -> None:
        command = shlex.join(["perdure", "login", "--mcp", path, entry.name])
        if challenge and challenge.insufficient_scope and challenge.scopes:
            scopes = " ".join(dict.fromkeys([*(await auth.status()).scopes, *challenge.scopes]))
            raise OAuthError(f'it needs more rights. Add "oauth": {{"scopes": "{scopes}"}} to it, and run `{command}`')
        raise OAuthError(f"it answered 401 Unauthorized. Check its key if it takes one, or sign in with `{command}`")

    store = FileOAuthStore(data_folder(), encryption_key=None)
    settings = {entry.url: _settings(entry.oauth)}
    app = OAuthApp("perdure", store=store, server_settings=settings, authorization_handler=name_the_command)
    return app.auth(entry.url, user_id="local")


def _settings(oauth: dict[str, str]) -> ServerSettings:
    from mcp.client.oauth import RegisteredClient, ServerSettings, client_credentials

    settings: dict[str, Any] = {"issuer": oauth.get("issuer")}
    if scopes := oauth.get("scopes") or oauth.get("scope"):
        settings["scopes"] = re.findall(r"[^\s,]+", scopes)
    port = oauth.get("callbackPort")
    if redirect_uri := oauth.get("redirectUri") or (port and f"http://localhost:{port}/callback"):
        settings |= {"redirect_uri": redirect_uri, "allow_fixed_redirect_uri": True}
    if oauth.get("clientId") and oauth.get("issuer"):  # without an issuer, the server could say where the secret goes
        secret = oauth.get("clientSecret")
        settings["client"] = RegisteredClient(issuer=oauth["issuer"], client_id=oauth["clientId"], client_secret=secret)
        if oauth.get("grantType") == "client_credentials":
            settings |= {"grant": client_credentials, "scopes": settings.get("scopes", [])}
    return ServerSettings(**settings)
