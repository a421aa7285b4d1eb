"""The routes that need no token: health, and the inspector's own files."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from perdure.server.errors import Refusal, stopping
from perdure.server.service import Service
from perdure.types.errors import NotFoundError, StoreError

router = APIRouter()
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@router.get("/health", tags=["health"], openapi_extra={"security": []})
async def health(request: Request) -> dict[str, str]:
    """200 while the store answers, and 503 if it does not or the server is stopping."""
    service: Service = request.app.state.service
    if service.is_stopping:
        raise stopping()
    try:
        await service.store.info("health")
    except StoreError:  # its own message names the store, which is not for strangers
        raise Refusal(503, "store_unavailable", "The store does not answer.") from None
    return {"status": "ok"}


@router.get("/", include_in_schema=False)
async def inspector() -> Response:
    return await asset("index.html")


@router.get("/inspector/{name}", include_in_schema=False)
async def asset(name: str) -> Response:
    if name not in _assets():
        raise NotFoundError("The inspector has no such file")
    return Response(_assets()[name], media_type=_TYPES[name.rpartition(".")[2]])


@cache
def _assets() -> dict[str, bytes]:
    folder = files("perdure.server") / "inspector"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name.rpartition(".")[2] in _TYPES}
