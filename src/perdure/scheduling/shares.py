"""Sharing a worker's places between the values of a metadata key, such as tenants."""

import time
from collections import Counter
from typing import Any

import msgspec
from msgspec.structs import replace

from perdure.ports.store import Claim, Claimed, SessionInfo, Store

_OTHERS = b""  # stands for every value that has not been served lately, and for sessions without the key
_SEARCH_SHARE = 0.1  # of the time, at most, goes on looking through a long queue for others who are not there


class Shares:
    """A free place goes to the value that holds the fewest, and among equals to the one that was served longest ago.

    A store can only leave values out of a claim. So it is one value's turn when all the others that are known to be
    waiting are left out. Most of its turns start from where its last one ended, and so pass no other's backlog.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._held: Counter[bytes] = Counter()
        self._waiting: dict[bytes, Any] = {_OTHERS: None}  # the values that may have more, in the order of their turns
        self._reached: dict[bytes, int] = {}  # for each of those, when its latest session had fallen due
        self._next_search = self._next_rewind = 0.0

    async def claim(self, store: Store, claim: Claim) -> Claimed:
        """Some of what `claim` asks for. It gives no session only if there is none."""
        may_search = time.monotonic() >= self._next_search
        while True:
            turns = (one for one in self._waiting if may_search or one != _OTHERS)
            turn = min(turns, key=self._held.__getitem__, default=_OTHERS)
            skipping = [(self._key, value) for one, value in self._waiting.items() if one not in (turn, _OTHERS)]
            limit, started = max(1, claim.limit // (len(skipping) + 2)), time.monotonic()
            reached = self._reached.pop(turn, None)
            if reached is not None and skipping and started < self._next_rewind:
                claimed = await store.claim(replace(claim, limit=limit, skipping=skipping, from_ms=reached))
            else:  # from the start, where a crash or a retry may have put one of its sessions
                claimed = await store.claim(replace(claim, limit=limit, skipping=skipping))
                if reached is not None:
                    self._next_rewind = started + (time.monotonic() - started) / _SEARCH_SHARE
            for info, due in claimed.sessions:
                if (name := self._name_of(info)) != _OTHERS:
                    self._reached[name] = due.at_ms or 0
            del self._waiting[turn]
            self._waiting.setdefault(_OTHERS)
            if claimed.sessions or not skipping:
                return claimed
            if turn == _OTHERS:
                may_search, self._next_search = False, started + (time.monotonic() - started) / _SEARCH_SHARE

    def take(self, info: SessionInfo) -> None:
        if (name := self._name_of(info)) != _OTHERS:
            self._held[name] += 1
            self._waiting.pop(name, None)
            self._waiting[name] = info.metadata[self._key]

    def give_back(self, info: SessionInfo) -> None:
        self._held -= Counter([self._name_of(info)])

    def _name_of(self, info: SessionInfo) -> bytes:
        return msgspec.json.encode(info.metadata[self._key], order="sorted") if self._key in info.metadata else _OTHERS
