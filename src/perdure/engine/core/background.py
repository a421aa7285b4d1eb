"""The session of a call that goes on in the background: how it begins, and what came of it."""

from perdure.engine.core.log import Log, entries_of
from perdure.journal import codec
from perdure.journal import entries as e
from perdure.types.messages import Message


def prompt_of(start: e.BackgroundStarted) -> Message:
    """Its run's prompt is the entry that started it."""
    return Message.user(codec.to_json(start).decode())


def start_in(prompt: Message) -> e.BackgroundStarted:
    start: e.BackgroundStarted = codec.decode(prompt.text)
    return start


def step_of(start: e.BackgroundStarted) -> e.StepStarted:
    """It keeps the call's id, which is also the key of its effect and the id of its approval."""
    return e.StepStarted(start.call_id, "call", start.name, start.arguments if start.written is None else start.written)


async def result_in(log: Log) -> e.ToolFinished | None:
    """Call it when all is stored."""
    entries = entries_of(log.store, log.session_id, 1, log.stored)
    return next(iter([entry async for _, entry in entries if type(entry) is e.ToolFinished]), None)
