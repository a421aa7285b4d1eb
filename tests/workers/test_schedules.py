"""Schedules: which times they name, and that each of those fires once."""

import asyncio
import os
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from perdure import ConfigError, Flow, Runtime, Schedule, workflow
from perdure.scheduling.timing import latest_tick
from perdure.server import AgentServer, Caller
from perdure.types.text import now_ms
from tests.stores.helpers import eventually

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
START = 20_000 * DAY


@workflow
async def digest(flow: Flow, topic: str = "news") -> str:
    return topic


def ms(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


async def ticks_of(runtime):
    return sorted([one.id async for one in runtime.sessions()])


@pytest.mark.parametrize(
    ("when", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T12:00Z", ["03:00+02:00", "02:30+02:00"]),  # there is no 02:30 that night
        ("30 2 * * *", "2027-10-30T12:00Z", ["02:30+02:00", "02:30+01:00"]),  # there are two
        ("0 2,3 * * *", "2027-03-27T12:00Z", ["03:00+02:00", "02:00+02:00", "03:00+02:00"]),
    ],
)
def test_a_time_of_day_comes_once_when_the_clocks_change_whenever_a_worker_asks(when, start, expected):
    timing = Schedule(when, digest, timezone="Europe/Oslo").internal.timing
    ticks = sorted({timing.after(now) for now in range(ms(start), ms(start) + 2 * DAY, 7 * MINUTE)})[:-1]
    local = [datetime.fromtimestamp(tick / 1000, ZoneInfo("Europe/Oslo")) for tick in ticks]
    assert [one.isoformat(timespec="minutes")[11:] for one in local] == expected
    assert len({one.date() for one in local}) == 2


@pytest.mark.parametrize("start", ["2027-03-27T22:00Z", "2027-10-30T22:00Z"])
def test_an_hourly_schedule_follows_real_time_when_the_clocks_change(start):
    timing = Schedule("0 * * * *", digest, timezone="Europe/Oslo").internal.timing
    ticks = sorted({timing.after(now) for now in range(ms(start), ms(start) + 6 * HOUR, 7 * MINUTE)})
    assert {later - earlier for earlier, later in pairwise(ticks)} == {HOUR}


@given(st.sampled_from(["30 2 * * *", "*/20 1-3 * * *", "0 9 * * MON"]), st.integers(0, 4 * DAY), st.integers(0, DAY))
def test_the_latest_tick_is_the_one_that_counting_finds(when, offset, span):
    timing = Schedule(when, digest, timezone="Europe/Oslo").internal.timing
    start, last = ms("2027-10-29T00:00Z") + offset, None
    while (tick := timing.after(last or start)) <= start + span:
        last = tick
    assert latest_tick(timing, start, start + span) == last


@pytest.mark.parametrize(
    ("when", "options", "message"),
    [
        ("61 * * * *", {}, "bad minute"),
        ("every day", {}, "wrong number of fields"),
        ("", {}, "wrong number of fields"),
        ("0 0 31 2 *", {}, "bad day-of-month"),
        ("0 0 */30 2 1#5", {}, "never comes"),
        ("0 30 2 * * *", {"timezone": "Europe/Oslo"}, "when the clocks change"),
        ("0 3 * * *", {"timezone": "Europe/Olso"}, "no time zone 'Europe/Olso'"),
        ("0 3 * * *", {"timezone": "Europe"}, "no time zone"),
        ("0 3 * * *", {"timezone": None}, "no time zone"),
        (timedelta(days=1), {"timezone": "Europe/Oslo"}, "interval has no time zone"),
        (timedelta(0), {}, "longer than 0"),
        (-1, {}, "from 0 seconds"),
        (None, {}, "seconds or a timedelta"),
        (60, {"input": {"topic": 5}}, "topic"),
        (60, {"name": ""}, "name"),
    ],
)
def test_a_bad_schedule_is_refused_at_once(when, options, message):
    with pytest.raises(ConfigError, match=message):
        Schedule(when, digest, **options)


def test_a_name_is_the_same_in_every_worker_and_tells_schedules_apart():
    @workflow
    async def stamped(flow: Flow, stamp: str = Field(default_factory=lambda: os.urandom(4).hex())) -> None: ...

    assert Schedule(60, stamped).name == Schedule(timedelta(minutes=1), stamped).name
    variants = [Schedule(60, digest), Schedule(61, digest), Schedule(60, digest, {"topic": "sport"})]
    assert len({one.name for one in [*variants, Schedule(60, digest, metadata={"tenant": "a"})]}) == 4
    with pytest.raises(ConfigError, match="same name, 'x'"):
        Runtime().worker(schedules=[Schedule(60, digest, name="x"), Schedule(61, digest, name="x")])
    with pytest.raises(ConfigError, match="takes a list"):
        Runtime().worker(schedules=variants[0])


async def test_only_the_latest_missed_tick_fires_and_never_again_once_its_session_is_gone(any_store_url):
    timetable = Schedule("* * * * *", digest, name="m").internal
    async with Runtime(any_store_url) as runtime:
        store = runtime.internal.store
        await timetable.catch_up(store, START + 1)
        assert await ticks_of(runtime) == []
        await asyncio.gather(*(timetable.catch_up(store, START + 365 * DAY + 90_000) for _ in range(5)))
        assert await ticks_of(runtime) == ["m-20251004T000100Z"]
        await runtime.delete("m-20251004T000100Z")
        for now in (START + 365 * DAY + 91_000, START + DAY):  # the second from a worker whose clock is behind
            await timetable.catch_up(store, now)
        assert await ticks_of(runtime) == []
        await timetable.catch_up(store, START + 365 * DAY + 2 * MINUTE)
        assert await ticks_of(runtime) == ["m-20251004T000200Z"]


async def test_ticks_are_passed_over_while_the_last_is_unfinished(any_store_url, caplog):
    @workflow
    async def slow(flow: Flow) -> None:
        await flow.receive("go")

    timetable = Schedule(60, slow, name="m").internal
    async with Runtime(any_store_url) as runtime:
        store = runtime.internal.store
        for minute in range(3):  # the first tick is still queued at the second
            await timetable.catch_up(store, START + minute * MINUTE)
        session = await runtime.session(slow, "m-20241004T000100Z")
        run = await session.resume()
        assert (await run.output()).status == "waiting"
        await timetable.catch_up(store, START + 3 * MINUTE)
        assert caplog.text.count("passes a tick over") == 2
        await session.signal("go")
        await run.result()
        for now in (START + 3 * MINUTE + 1, START + 4 * MINUTE):
            await timetable.catch_up(store, now)
        assert await ticks_of(runtime) == ["m-20241004T000100Z", "m-20241004T000400Z"]


async def test_three_workers_fire_each_tick_once(deployment):
    ran = []

    def note(session_id: str) -> None:
        ran.append(session_id)

    @workflow
    async def often(flow: Flow) -> None:
        await flow.call(note, flow.session_id)

    for _ in range(3):
        await deployment.worker(schedules=[Schedule(0.25, often, metadata={"tenant": "a"})])
    await eventually(lambda: len(ran) >= 4)
    assert len(ran) == len(set(ran))
    assert all(one[-4:] in ("250Z", "500Z", "750Z") or "." not in one for one in ran)
    session = await (await deployment.runtime()).open(ran[0])
    assert session.info.metadata == {"schedule": Schedule(0.25, often, metadata={"tenant": "a"}).name, "tenant": "a"}


async def test_a_server_keeps_its_schedules_and_shows_each_caller_their_own(deployment):
    schedules = [
        Schedule(0.2, digest, name="often", metadata={"owner": "ann"}),
        Schedule("0 3 1 1 *", digest, name="yearly", timezone=ZoneInfo("Europe/Oslo")),
    ]
    callers = {"ann": "ann", "bob": "bob", "root": Caller("root", sees="all")}
    server = AgentServer(
        runtime=await deployment.runtime(), schedules=schedules, authenticate=lambda ask: callers[ask.headers["who"]]
    )
    if deployment.temporal:
        await deployment.worker(digest)

    async def listed(who):
        return (await client.get("/v1/schedules", headers={"who": who})).json()["schedules"]

    async def finished():
        return [one for one in await listed("ann") if one["last"] and one["last"]["status"] == "finished"]

    async with (
        server.lifespan(),
        httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://x") as client,
    ):
        (often,) = await eventually(finished)
        assert often["last"]["session_id"].startswith("often-")
        assert datetime.fromisoformat(often["next"]) > datetime.fromisoformat(often["last"]["at"])
        assert await listed("bob") == []
        _, yearly = await listed("root")
    assert timedelta(0) < datetime.fromisoformat(upcoming := yearly.pop("next")) - datetime.now(UTC)
    assert upcoming.endswith("-01-01T02:00:00Z")
    assert yearly == {"name": "yearly", "agent": "digest", "when": "0 3 1 1 * (Europe/Oslo)", "last": None}


async def test_a_server_shows_the_schedules_that_others_keep_or_have_dropped(store_url):
    now, day = now_ms(), 1440 * MINUTE
    async with Runtime(store_url) as worker, Runtime(store_url) as runtime:
        for name, when, last_seen in (
            ("changed", "0 3 1 1 *", now),
            ("changed", "0 4 1 1 *", now),
            ("dropped", 3600, now - day),
            ("retired", 3600, now - 8 * day),
        ):
            await Schedule(when, digest, name=name).internal.catch_up(worker.internal.store, last_seen)
        transport = httpx.ASGITransport(AgentServer(runtime=runtime, token="t"))
        async with httpx.AsyncClient(transport=transport, headers={"authorization": "Bearer t"}) as client:
            changed, dropped = (await client.get("http://x/v1/schedules")).json()["schedules"]
    assert (changed["when"], changed["next"][4:]) == ("0 4 1 1 * (UTC)", "-01-01T04:00:00Z")
    assert (dropped["name"], dropped["agent"], dropped["when"]) == ("dropped", "digest", "every 1:00:00")
    assert datetime.fromisoformat(dropped["next"]) < datetime.now(UTC)


@pytest.mark.parametrize(("hours", "fired"), [(10, ["04T03"]), (34, ["04T03", "05T04"])])
async def test_a_change_of_times_fires_no_tick_unless_one_was_missed(hours, fired):
    async with Runtime() as runtime:
        store, old = runtime.internal.store, Schedule("0 3 * * *", digest, name="m").internal
        for now in (START, START + 180 * MINUTE):
            await old.catch_up(store, now)
        await (await (await runtime.session(digest, "m-20241004T030000Z")).resume()).result()
        await Schedule("0 4 * * *", digest, name="m").internal.catch_up(store, START + hours * 60 * MINUTE, True)
        assert await ticks_of(runtime) == [f"m-202410{one}0000Z" for one in fired]
