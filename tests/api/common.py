import asyncio


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def results(body):
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


def said(body):
    return [(message["role"], message.get("content")) for message in body["messages"]]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


async def text_of(events):
    return "".join([event.data.text async for event in events if event.event_type == "text_delta"])


class Gate:
    """A tool, `wait`, that runs until it is let go."""

    def __init__(self):
        self.entered, self.opened, self.cancelled = asyncio.Event(), asyncio.Event(), False

    async def wait(self) -> str:
        self.entered.set()
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled = True
            raise
        return "waited"
