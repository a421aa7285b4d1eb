import asyncio
import inspect
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from perdure.journal import codec
from perdure.journal import entries as e
from perdure.ports.store import Commit, NewSession, SessionInfo
from perdure.types.messages import Message
from tests.support import postgres

SAMPLES = Path(__file__).parent / "samples"


def new(session_id, entries=(), inbox=None, agent="agent", due=None, **info):
    return NewSession(SessionInfo(session_id, agent, **info), entries, inbox or {}, due)


def prompt(run_id, text="hello", agent="agent", **more):
    return e.RunStarted(run_id, agent, Message.user(text), **more)


def steer(text="more"):
    return e.Steered(Message.user(text))


def notes(*texts):
    return [e.InstructionsChanged(str(text), at=1) for text in texts]


def commit(head, entries, status="running", **more):
    return Commit(head, entries, status, more.pop("total_tokens", 0), **more)


async def leased(store, session_id="s"):
    assert await store.create([new(session_id)])
    return await store.acquire(session_id)


def sql(url, statement):
    """Go behind the store's back."""
    if not url.startswith("sqlite"):
        return postgres.sql(url, statement)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def load_sample(url, version):
    kind = url.partition(":")[0]
    dump = (SAMPLES / f"format-{version}.{kind}.sql").read_text(encoding="utf-8")
    if kind == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.executescript(dump)
    else:
        sql(url, dump)
    return url


def types_read_whole(url):
    """The types of the stored entries, once each has been seen to decode with nothing dropped."""
    bodies = [body for (body,) in sql(url, "SELECT body FROM entries UNION ALL SELECT body FROM inbox")]
    assert [json.loads(codec.to_json(codec.decode(body))) for body in bodies] == list(map(json.loads, bodies))
    return {json.loads(body)["type"] for body in bodies}


async def eventually(check, seconds=30):
    async with asyncio.timeout(seconds):
        while not (result := await value if inspect.isawaitable(value := check()) else value):
            await asyncio.sleep(0.02)
    return result
