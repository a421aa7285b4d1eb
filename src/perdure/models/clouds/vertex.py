"""Google's Vertex AI. google-auth finds the credentials, and keeps their token fresh. Everything here blocks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import SplitResult

from perdure.models.options import check_place, from_environment
from perdure.types.errors import ModelError, describe, missing_extra

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}


class Vertex:
    remedy = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS, and check its roles."

    def __init__(self, model: str, region: str | None, project: str | None) -> None:
        is_claude = model.startswith("claude")  # whose SDK has variables of its own
        self._region = region or from_environment(["CLOUD_ML_REGION"] * is_claude + ["GOOGLE_CLOUD_LOCATION"])
        self._project = project or from_environment(
            ["ANTHROPIC_VERTEX_PROJECT_ID"] * is_claude + ["GOOGLE_CLOUD_PROJECT"]
        )
        self._lock = threading.Lock()  # so that many requests share one renewal

    def locate(self, address: SplitResult) -> SplitResult:
        if "/projects/" in address.path:
            return address
        if not (project := self._project):
            with _explained(), self._lock:
                project = self._defaults[1] or ""
        if not project:
            raise ModelError("there is no Google Cloud project. Set GOOGLE_CLOUD_PROJECT, or pass project.")
        region = check_place("The Vertex region", self._region or "global")
        return address._replace(
            scheme=address.scheme or "https",
            netloc=address.netloc or _HOSTS.get(region, f"{region}-aiplatform.googleapis.com"),
            path=f"{address.path}/projects/{check_place('The project', project, also='.:')}/locations/{region}",
        )

    def sign(self, url: str, body: bytes) -> dict[str, str]:
        headers: dict[str, str] = {}
        with _explained(), self._lock:
            from google.auth.transport.requests import Request

            credentials = self._defaults[0]
            if not credentials.valid:
                credentials.refresh(Request())
            credentials.apply(headers)
        return headers

    @cached_property
    def _defaults(self) -> tuple[Any, str | None]:
        """The application's default credentials, and the project that they name."""
        import google.auth

        return google.auth.default(scopes=_SCOPES)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        import google.auth.transport.requests  # noqa: F401
        from google.auth import exceptions
    except ImportError:
        raise missing_extra("vertex", "Signing in to Vertex") from None
    try:
        yield
    except exceptions.GoogleAuthError as error:
        may_pass = isinstance(error, exceptions.TransportError) or error.retryable
        problem = f"cannot get Google credentials: {describe(error).rstrip('.')}."
        raise ModelError(problem, "connection" if may_pass else "auth") from None
