"""What only the inspector asks for. These routes change with the page, so the API's description leaves them out."""

from fastapi import APIRouter

from perdure.server.page_routes import attention, markdown, runs, search, spend, turns

router = APIRouter(prefix="/inspector", include_in_schema=False)
for routes in (attention, markdown, runs, search, spend, turns):
    router.include_router(routes.router)
