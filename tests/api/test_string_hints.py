"""Hints that are strings, and that name types which are not at the top of their module."""

from __future__ import annotations

from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from perdure import Agent, ConfigError, Runtime, tool
from tests.api.common import results
from tests.support.chat_server import call


class Calendar:
    class Slot(BaseModel):
        hour: int

    def plain(self, slot: Slot) -> int:
        return slot.hour

    @tool
    def date(self, slot: Slot, day: date) -> int:
        return slot.hour + day.day

    def list(self) -> None: ...

    @tool
    def count(self, slots: list[Slot]) -> int:
        return len(slots)


def decorated_in_a_factory():
    class Address(BaseModel):
        city: str

    @tool
    def made(address: Address) -> str:
        return address.city

    return made


async def test_local_and_nested_types_are_found(serve):
    class Address(BaseModel):
        street: str

    Size, most = Literal["small"], 3

    def ship(address: Address | None, size: Size, count: Annotated[int, Field(le=most)]) -> str:
        return address.street

    slot, calendar = {"hour": 9}, Calendar()
    calls = [
        call("ship", address={"street": "High"}, size="small", count=3),
        call("made", address={"city": "Oslo"}),
        call("plain", slot=slot),
        call("date", slot=slot, day="2030-01-02"),
        call("count", slots=[slot]),
    ]
    server = serve(calls, "done")
    tools = [ship, decorated_in_a_factory(), calendar.plain, calendar.date, calendar.count]
    await Agent(server.model(), tools=tools).run("go")
    assert results(server.requests[-1]) == ["High", "Oslo", "9", "11", "1"]


async def test_a_step_returns_a_local_type(serve):
    class Receipt(BaseModel):
        number: int

    def book() -> Receipt:
        return Receipt(number=1)

    session = await Runtime().session(Agent(serve().model()))
    assert await session.call(book, key="k") == Receipt(number=1)


def test_a_type_whose_scope_has_gone_is_explained(serve):
    def factory():
        class Address(BaseModel):
            city: str

        def ship(address: Address): ...

        return ship

    with pytest.raises(ConfigError, match=r"Address.*apply @tool"):
        Agent(serve().model(), tools=[factory()])
