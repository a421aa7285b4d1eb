"""A model that needs no script, and ways to see what has come of a background call."""

import asyncio
import json
import re

from perdure import Agent, StoreError, events
from perdure.stores import open_store
from perdure.testing import ScriptedModel, call

OUTCOME = re.compile(r'<background_result id="\w+" outcome="(\w+)">\n(.*)\n</background_result>', re.DOTALL)


def obliging(request):
    """Makes the call that a prompt such as `refund {"order": "A17"}` names, and repeats any outcome."""
    last = request.messages[-1]
    name, _, arguments = last.text.partition(" ")
    if name in {tool.name for tool in request.tools}:
        return call(name, **json.loads(arguments or "{}"))
    found = OUTCOME.search(last.text)
    return f"{found[1]}: {found[2]}" if found else last.tool_results[0].content if last.role == "tool" else "Hello."


def agent_with(*tools, **settings):
    return Agent(ScriptedModel(*[obliging] * 300), tools=tools, **{"name": "support"} | settings)


async def until(session, condition):
    async with asyncio.timeout(20):
        while True:
            await session.refresh()
            if found := condition():
                return found
            await asyncio.sleep(0.01)


def outcomes(session):
    found = (OUTCOME.search(one.text) for one in session.conversation.messages if one.origin == "tool")
    return [(one[1], one[2]) for one in found]


async def settled(session, count=1):
    """The outcomes, once the agent has replied to so many."""

    def has_replied():
        is_idle = session.status == "finished" and session.conversation.messages[-1].role == "assistant"
        return is_idle and len(outcomes(session)) >= count

    await until(session, has_replied)
    return outcomes(session)


async def runs_in(session):
    return [event.data async for event in session.events() if isinstance(event.data, events.RunStarted)]


class Dying:
    """A store whose process stops at its nth write, which may or may not have happened."""

    def __init__(self, url, nth, *, has_written, recovers):
        self.store, self.left, self.has_written, self.recovers = open_store(url), nth, has_written, recovers

    def __getattr__(self, name):
        method = getattr(self.store, name)

        async def write(*arguments):
            self.left -= 1
            is_lost = self.left == 0 or (self.left < 0 and not self.recovers)
            result = await method(*arguments) if not is_lost or (self.left == 0 and self.has_written) else None
            if is_lost:
                raise StoreError("The disk has failed")
            return result

        return write if name in ("create", "post", "save_staged", "append") else method
