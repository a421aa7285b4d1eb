"""Notifications between processes, by LISTEN and NOTIFY. Any may be lost, so a slow poll stands behind them.

A transaction that notifies holds a lock on the whole server until its commit is on disk. Notifications are therefore
sent after the write that they are about, in batches, by statements that have nothing to sync.
"""

import asyncio
import hashlib
import os
import time
from collections import defaultdict
from contextlib import suppress

import psycopg

from perdure.ports.store import Change
from perdure.stores.postgres.connection import Connection, is_pooled, rows
from perdure.stores.postgres.database import RETRY_SECONDS, Database
from perdure.stores.watchers import Versions, Watchers
from perdure.types.errors import StoreError

POLL_SECONDS = 2.0
POLL_ONLY_SECONDS = 0.2  # where LISTEN does not work
_PROBE_SECONDS = 0.5
# What nobody waits for is held, for more to join it: the longer, the more sessions are sending. Every listening
# connection reads every notification, so their number is what loads the server.
LEAST_HOLD, _HOLD_PER_SESSION, _MOST_HOLD = 0.01, 0.001, 0.5
_PAYLOAD = 7_900  # PostgreSQL's limit is 8,000 bytes
_CHANGES, _LIVE = "_perdure", "_perdure_live"
_NOTIFY = f"SELECT perdure.notify(%b::text[], %b::text[], '{_LIVE}')"
_FOLLOW = "INSERT INTO perdure.followers VALUES ('{}', pg_backend_pid()) ON CONFLICT DO NOTHING"
_UNFOLLOW = "DELETE FROM perdure.followers WHERE channel = '{}' AND pid = pg_backend_pid()"
_FORGET_GONE = "DELETE FROM perdure.followers WHERE pid NOT IN (SELECT pid FROM pg_stat_activity)"
_VERSIONS = "SELECT id, head, inbox_version FROM perdure.sessions WHERE id = ANY (%b::text[])"


def _channel(kind: str, session_id: str) -> str:
    """The hash comes first, since the server compares a notification's channel with each that is listened to."""
    return hashlib.sha256(session_id.encode(errors="replace")).hexdigest()[:24] + kind


class Notifier:
    """Each session has a channel for changes and one for live text, so a process hears only what it asked for."""

    def __init__(self, database: Database, watchers: Watchers[Change], listeners: Watchers[str]) -> None:
        self._database = database
        self._watchers, self._listeners = watchers, listeners
        self._versions = Versions(watchers)
        self._subscribed: dict[str, str] = {}  # session ids by channel
        self._to_subscribe: set[str] = set()
        self._changes: set[tuple[str, Change]] = set()
        self._live: dict[str, list[str]] = defaultdict(list)
        self._live_in_flight: dict[str, list[str]] = {}
        self._sent, self._next_sent = asyncio.Event(), asyncio.Event()  # of the batch in flight, and of the next
        self._needs_round_trip = False
        self._to_send: set[str] = set()  # sessions whose live text is held no longer
        self._hold = LEAST_HOLD
        self._timer: asyncio.TimerHandle | None = None
        self._has_work = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def subscribe(self, session_id: str) -> None:
        """Start or stop listening for a session, as its watchers and listeners now require."""
        self._to_subscribe.add(session_id)
        self._wake(at_once=True)

    def announce(self, session_id: str, change: Change) -> None:
        """Tell other processes."""
        self._changes.add((session_id, change))
        self._wake(at_once=True)

    def broadcast(self, session_id: str, text: str) -> None:
        """`text` is ASCII. Listeners get it in order, but cut and joined anywhere."""
        self._live[session_id].append(text)
        self._wake()

    async def flush(self, session_id: str) -> None:
        """Wait until what has been broadcast for this session is sent, or lost."""
        if session_id in self._live:
            self._to_send.add(session_id)
            await self.round_trip()
        elif session_id in self._live_in_flight:
            await self._sent.wait()

    async def round_trip(self) -> None:
        """Wait until all that has been asked is done, and every notification that was sent before now has arrived."""
        self._needs_round_trip = True
        self._wake(at_once=True)
        await self._next_sent.wait()

    def _wake(self, at_once: bool = False) -> None:
        self._task = self._task or asyncio.create_task(self._stay_connected())
        if at_once:
            self._has_work.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._hold, self._release_held)

    def _release_held(self) -> None:
        self._hold = min(max(LEAST_HOLD, len(self._live) * _HOLD_PER_SESSION), _MOST_HOLD)
        self._to_send.update(self._live)
        self._timer = None
        self._has_work.set()

    async def _stay_connected(self) -> None:
        while True:
            with suppress(psycopg.Error, StoreError):  # whoever reads or writes will meet it, and report it
                await self._database.run(rows, "SELECT 1")  # sets the schema up
                async with await self._database.connect() as db:
                    await self._serve(db)
            self._sent.set()
            self._next_batch()
            self._live_in_flight = {}
            self._sent.set()
            await asyncio.sleep(RETRY_SECONDS)

    async def _serve(self, db: Connection) -> None:
        can_listen = not await is_pooled(db) or await self._hears_through_pooler(db)
        own_pid, period = db.info.backend_pid, POLL_SECONDS if can_listen else POLL_ONLY_SECONDS
        db.add_notify_handler(lambda notice: self._hear(notice.channel, notice.payload, notice.pid == own_pid))
        self._subscribed = {}
        if can_listen:
            await rows(db, _FORGET_GONE)
        self._to_subscribe.update(self._watchers.session_ids(), self._listeners.session_ids())
        next_poll = time.monotonic() + period
        while True:
            changes, needs_round_trip = self._next_batch()
            session_ids, self._to_subscribe = self._to_subscribe, set()
            if can_listen:
                await self._update_subscriptions(db, session_ids)
            await self._send(db, changes, needs_round_trip)
            if time.monotonic() >= next_poll:
                next_poll = time.monotonic() + period
                await self._poll(db)
            await self._listen(db, next_poll - time.monotonic())

    async def _hears_through_pooler(self, db: Connection) -> bool:
        """A pooler in session mode passes notifications on. One in transaction mode does not."""
        channel = f"probe_{os.urandom(8).hex()}"
        await db.execute(f"LISTEN {channel}".encode())
        await self._database.run(rows, f"NOTIFY {channel}")
        return bool([notice async for notice in db.notifies(timeout=_PROBE_SECONDS, stop_after=1)])

    async def _poll(self, db: Connection) -> None:
        for audience in (self._watchers, self._listeners):
            self._to_subscribe.update(audience.drop_closed_loops())
        if session_ids := self._watchers.session_ids():  # no session is named DUE_WORK, so it always seems changed
            found = await rows(db, _VERSIONS, [session_ids])
            self._versions.compare(session_ids, {row[0]: row[1:] for row in found})

    async def _listen(self, db: Connection, seconds: float) -> None:
        """Take in notifications until there is something to do."""

        def read() -> None:
            try:
                db.pgconn.consume_input()
            except psycopg.Error:
                loop.remove_reader(socket)
                self._has_work.set()
            while (notice := db.pgconn.notifies()) and db.pgconn.notify_handler:
                db.pgconn.notify_handler(notice)

        loop, socket = asyncio.get_running_loop(), db.fileno()
        loop.add_reader(socket, read)
        timer = loop.call_later(seconds, self._has_work.set)
        try:
            await self._has_work.wait()
        finally:
            timer.cancel()
            loop.remove_reader(socket)
        if db.closed:
            raise psycopg.OperationalError("the connection is lost")

    def _hear(self, channel: str, payload: str, is_own: bool) -> None:
        if (session_id := self._subscribed.get(channel)) is None:
            return
        if channel.endswith(_LIVE):
            self._listeners.notify(session_id, payload.partition(" ")[2])
        elif not is_own:
            self._watchers.notify(session_id, "journal" if payload == "journal" else "inbox")

    async def _update_subscriptions(self, db: Connection, session_ids: set[str]) -> None:
        commands = []
        for session_id in session_ids:
            for kind, audience in ((_CHANGES, self._watchers), (_LIVE, self._listeners)):
                channel = _channel(kind, session_id)
                if session_id in audience and channel not in self._subscribed:
                    self._subscribed[channel] = session_id
                    commands.append(f'LISTEN "{channel}"')
                    commands += [_FOLLOW.format(channel)] if kind == _LIVE else []
                elif session_id not in audience and channel in self._subscribed:
                    del self._subscribed[channel]
                    commands.append(f'UNLISTEN "{channel}"')
                    commands += [_UNFOLLOW.format(channel)] if kind == _LIVE else []
        if commands:
            await db.execute(";".join(commands).encode(), prepare=False)
        for session_id in session_ids:  # something may have happened before the LISTEN
            self._watchers.notify(session_id, "inbox")

    def _next_batch(self) -> tuple[set[tuple[str, Change]], bool]:
        self._has_work.clear()
        self._sent, self._next_sent = self._next_sent, asyncio.Event()
        self._live_in_flight = {session_id: self._live.pop(session_id) for session_id in self._to_send}
        batch = self._changes, self._needs_round_trip
        self._changes, self._needs_round_trip, self._to_send = set(), False, set()
        return batch

    async def _send(self, db: Connection, changes: set[tuple[str, Change]], needs_round_trip: bool) -> None:
        notices: list[tuple[str, str]] = []
        for session_id, pieces in self._live_in_flight.items():
            channel, text = _channel(_LIVE, session_id), "".join(pieces)
            # Numbered, since equal payloads in one transaction are delivered once.
            notices += [(channel, f"{at} {text[at : at + _PAYLOAD]}") for at in range(0, len(text), _PAYLOAD)]
        notices += [(_channel(_CHANGES, session_id), change) for session_id, change in changes]
        if notices:
            await rows(db, _NOTIFY, [list(column) for column in zip(*notices, strict=True)])
        elif needs_round_trip:
            await rows(db, "SELECT 1")
        self._live_in_flight = {}
        self._sent.set()

    async def close(self) -> None:
        if self._task is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.round_trip()
            self._task.cancel()
            await asyncio.wait([self._task])
