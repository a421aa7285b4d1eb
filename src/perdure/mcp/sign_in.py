"""Signing in to a server. The SDK's OAuth client does the work; here it is given each tenant's name."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from perdure.types.errors import ConfigError

if TYPE_CHECKING:
    import httpx2
    from mcp.client.oauth import OAuthApp, OAuthError

Auth: TypeAlias = "httpx2.Auth | OAuthApp"

NO_CREDENTIALS = (
    "It needs a key or a sign-in: give MCPServer the headers that it asks for, "
    'or auth=BrowserAuth("My app") from mcp.client.oauth'
)
REFUSED_CREDENTIALS = "It refused the credentials: check that the key in its headers, url or auth is right and current"


def check_auth(auth: object, *, has_url: bool, has_tenant: bool) -> None:
    import httpx2
    from mcp.client.oauth import OAuthApp

    if not has_url:
        raise ConfigError("auth goes with a url. A server that is started by a command takes its keys in env.")
    if not isinstance(auth, httpx2.Auth | OAuthApp):  # it may be a key, so it is not quoted
        raise ConfigError("auth takes a class of mcp.client.oauth, such as BrowserAuth. A key goes in headers.")
    if isinstance(auth, OAuthApp) and not has_tenant:
        raise ConfigError("An OAuthApp keeps tokens by tenant, so add tenant=, such as lambda ctx: ctx.deps.tenant_id")
    if has_tenant and not isinstance(auth, OAuthApp):
        raise ConfigError(f"All tenants would share the tokens of one {type(auth).__name__}. Give auth an OAuthApp.")


def tenant_auth(auth: Auth, url: str, tenant: str) -> httpx2.Auth:
    from mcp.client.oauth import OAuthApp

    return auth.auth(url, user_id=tenant) if isinstance(auth, OAuthApp) else auth


def describe_refusal(error: OAuthError) -> str:
    """What went wrong with a sign-in, and what to do about it."""
    from mcp.client.oauth import AuthorizationRequiredError

    text = str(error).rstrip(".") + (f" ({error.description[:300]})" if error.description else "")
    if not isinstance(error, AuthorizationRequiredError) or error.context is None:
        return text
    scopes = f", additional_scopes={list(error.challenge.scopes)}" if error.challenge and error.challenge.scopes else ""
    start = f"app.auth(url, user_id={error.context.user_id!r}).start_authorization(session_id=…{scopes})"
    return f"{text}. Have the user sign in at the address that {start} gives, and then try again"
