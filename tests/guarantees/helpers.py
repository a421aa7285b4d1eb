import asyncio
import inspect

from perdure.events import ToolFinished


async def until(condition, seconds=30):
    """Wait until a function, sync or async, gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while not (value := await given if inspect.isawaitable(given := condition()) else given):
            await asyncio.sleep(0.005)
    return value


async def forever():
    await asyncio.Event().wait()


async def entries(session, kind=object):
    return [event.data async for event in session.events() if isinstance(event.data, kind)]


async def outcomes(session):
    return [(entry.name, entry.outcome) for entry in await entries(session, ToolFinished)]


def said(request, role):
    """The contents of one role's messages in a request's body."""
    return [message["content"] for message in request["messages"] if message["role"] == role]
