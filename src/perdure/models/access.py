"""How one model's server is reached: its address, and the credentials of each request."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol
from urllib.parse import SplitResult, urlsplit

from perdure.models.clouds.bedrock import Bedrock
from perdure.models.clouds.vertex import Vertex
from perdure.models.endpoint import Endpoint
from perdure.models.options import Options, address_of, from_environment
from perdure.models.presets import Service
from perdure.models.secrets import redact, secrets_in_address, secrets_in_headers
from perdure.tools.threads import call_user
from perdure.types.errors import AgentError, ConfigError, ModelError, describe


class Cloud(Protocol):
    """Its methods may block."""

    remedy: str  # for refused credentials

    def locate(self, address: SplitResult) -> SplitResult:
        """The base URL, given what the user said of it, which may be nothing."""

    def sign(self, url: str, body: bytes) -> dict[str, str]: ...


class Access:
    def __init__(self, name: str, service: Service, options: Options, patience: float) -> None:
        """`patience` is the seconds that getting credentials, or a connection, may take."""
        self._service = service
        self._patience = patience
        self._cloud = _cloud_of(name, service, options)
        self.address = address_of(service, options.get("base_url"))
        self._headers = {header.lower(): value for header, value in (options.get("headers") or {}).items()}
        self._usual_headers = {h: v for h, variable in service.header_variables if (v := os.environ.get(variable))}
        self._endpoint: Endpoint | None = None

        key, self._key_header = options.get("api_key"), service.key_header
        if key is None and not (key := from_environment(service.key_variables)):
            key, self._key_header = from_environment(service.token_variables), "authorization"
        self._key = "" if callable(key) else key.strip()
        self._key_function = key if callable(key) else None
        if callable(key) and service.function_gives_token:
            self._key_header = "authorization"
        # The one hook for credentials that change: from a request's URL and body to the headers that it needs.
        self._sign: Callable[[str, bytes], Any] | None = None
        if callable(key):
            self._sign = self._ask_for_key
        elif self._cloud and not (self._key or "authorization" in self._headers or "@" in self.address.netloc):
            self._sign = self._cloud.sign

    async def endpoint(self, route: Callable[[], tuple[str, dict[str, str]]]) -> Endpoint:
        if self._endpoint is None:
            address = await self._in_time(self._cloud.locate, self.address) if self._cloud else self.address
            self._endpoint = self._endpoint or self._open(address, *route())
        return self._endpoint

    async def fresh_headers(self, url: str, body: bytes) -> dict[str, str]:
        return await self._in_time(self._sign, url, body) if self._sign else {}

    def redact(self, text: str, fresh_headers: Mapping[str, str]) -> str:
        in_headers = secrets_in_headers({**self._headers, **fresh_headers})
        return redact(text, [self._key, *in_headers, *secrets_in_address(self.address)])

    @property
    def remedy(self) -> str:
        """For credentials that are missing or refused."""
        if self._key_function:
            return "Check the function that was given as api_key."
        if self._cloud:
            return self._cloud.remedy
        return f"Set {self._service.key_variables[0]} to a valid key, or pass api_key."

    def _open(self, address: SplitResult, path: str, headers: dict[str, str]) -> Endpoint:
        service = self._service
        if not address.netloc:
            raise ModelError(f"there is no address. Set {service.url_variables[0]}, or pass base_url.")
        headers |= {"content-type": "application/json", "user-agent": "perdure", **self._usual_headers}
        if self._key:
            headers |= self._as_header(self._key)
        elif service.needs_key and address.netloc == urlsplit(service.url).netloc and not (self._headers or self._sign):
            raise ModelError("there is no API key.", "auth")
        path, _, query = path.partition("?")
        url = address._replace(path=address.path + path, query="&".join(filter(None, (address.query, query))))
        try:
            return Endpoint(url.geturl(), headers | self._headers, self._patience)
        except ValueError:
            raise ModelError("base_url is not a valid address.") from None

    async def _ask_for_key(self, url: str, body: bytes) -> dict[str, str]:
        assert self._key_function
        try:
            key = await call_user(self._key_function)
        except AgentError:
            raise
        except Exception as error:
            problem = f"the api_key function failed: {describe(error).rstrip('.')}."
            raise ModelError(
                problem, "connection" if isinstance(error, ConnectionError | TimeoutError) else "auth"
            ) from None
        if not (isinstance(key, str) and key.strip()):
            raise ModelError(f"the api_key function must return a key as text, not {type(key).__name__}.", "auth")
        return self._as_header(key.strip())

    def _as_header(self, key: str) -> dict[str, str]:
        if not (key.isascii() and key.isprintable()):
            raise ModelError("the API key has characters that no key has.", "auth")
        return {self._key_header: f"Bearer {key}" if self._key_header == "authorization" else key}

    async def _in_time(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            async with asyncio.timeout(None if self._patience == math.inf else self._patience):
                return await call_user(function, *arguments)
        except TimeoutError:
            raise ModelError(f"no credentials came for {self._patience:g} seconds.", "timeout") from None


def _cloud_of(name: str, service: Service, options: Options) -> Cloud | None:
    region, project = options.get("region"), options.get("project")
    if service.cloud == "vertex":
        return Vertex(name, region, project)
    if project or (region and not service.cloud):
        raise ConfigError("region is for preset='bedrock' or 'vertex', and project for preset='vertex'")
    return Bedrock(name, region) if service.cloud else None
