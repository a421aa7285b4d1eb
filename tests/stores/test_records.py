"""What every store must do for operators: list runs, sum usage, and purge."""

import asyncio
import random
from datetime import date

import pytest
from msgspec.structs import replace

from perdure.journal import entries as e
from perdure.journal.due import Due
from perdure.ports.operations import DAY_MS, Backlog, Mention, Purge, RunQuery, UnknownCall, UsageQuery, UsageRow
from perdure.ports.store import Query, Reservation
from perdure.stores.memory import MemoryStore
from perdure.types.messages import Message, StopReason, Usage
from perdure.types.text import now_ms
from tests.stores.helpers import commit, new, prompt, steer


def reply(tokens, at, cost=0.5, model="test:a"):
    return e.ModelReplied(Message("assistant", ()), StopReason.STOP, Usage(tokens, 1, model=model, cost=cost), at=at)


def whole_run(run_id, at, status="finished", agent="agent", tokens=10):
    return [prompt(run_id, agent=agent, at=at), reply(tokens, at + 1), e.RunEnded(run_id, status, at=at + 2)]


async def write(store, session_id, *commits, **info):
    await store.create([new(session_id, **info)])
    lease = await store.acquire(session_id)
    for entries in commits:
        await store.append(lease, commit((await store.info(session_id)).entries, entries, "finished"))
    await store.release(lease)


async def listed(store, **query):
    return [run.run_id for run in await store.runs(RunQuery(**query))]


async def tokens(store, group_by=None, **query):
    return {row.group: row.input_tokens for row in await store.usage(UsageQuery(group_by, **query))}


async def test_a_run_is_listed_as_each_commit_leaves_it(store):
    await write(store, "s", [prompt("1", at=1000), reply(10, 1500), e.RunPaused("1", at=2000)], metadata={"t": "a"})
    (run,) = await store.runs(RunQuery())
    assert (run.session_id, run.status, run.duration, run.cost, run.metadata) == ("s", "paused", None, 0.5, {"t": "a"})
    failure = e.RunEnded("1", "failed", "no\0 luck", "max_turns", at=4000)
    await write(
        store, "s", [e.RunResumed("1", "other", at=3000)], [reply(5, 3500, None)], [failure, prompt("2", at=4000)]
    )
    second, run = await store.runs(RunQuery())
    assert (run.agent, run.status, run.error, run.limit) == ("other", "failed", "no\ufffd luck", "max_turns")
    assert (run.duration, run.input_tokens, run.output_tokens, run.cost) == (3, 15, 2, None)
    assert (second.run_id, second.agent, second.status, second.cost) == ("2", "agent", "running", 0)


async def test_runs_are_filtered_and_paged(store):
    for n in range(6):
        entries = whole_run(str(n), n * 100, ("failed", "finished")[n % 2], "ab"[n // 3])
        await write(store, f"s{n % 4}", entries, metadata={"team": n % 4 // 2, "all": True})
    await write(store, "s0/call", whole_run("child", 900), parent="s0")
    assert await listed(store, status="failed") == ["4", "2", "0"]
    assert await listed(store, agent="b", metadata={"all": True, "team": 0}) == ["5", "4"]
    assert await listed(store, since_ms=102, until_ms=302) == ["2", "1"]
    first = await store.runs(RunQuery(limit=2))
    await store.delete("s0")
    assert await listed(store, after=tuple(map(int, first[-1].cursor.split(".")))) == ["3", "2", "1"]


async def test_unknown_outcomes_are_found_whatever_came_after(store):
    lost = e.ToolFinished("c1", "pay", "?", "unknown")
    through_child = e.ToolFinished("c2", "helper", "done", unknown=("fingerprint",))
    await write(store, "s", [prompt("1"), lost, through_child], whole_run("2", now_ms()), metadata={"t": "a"})
    await write(store, "s/c2", [prompt("child"), lost], parent="s")
    await write(store, "s/step:k", [prompt("step", at=1), lost], parent="s")
    run, step = await store.runs(RunQuery(unknown=True, metadata={"t": "a"}))
    assert run.unknown == (UnknownCall("c1", "pay", 2), UnknownCall("c2", "helper", 3))
    assert (step.session_id, step.metadata) == ("s/step:k", {"t": "a"})
    assert await listed(store, unknown=True, metadata={"t": "b"}) == []
    assert (await store.backlog(0)).unknown == 3


async def test_each_request_counts_once_under_the_outermost_session_s_metadata(store):
    child = whole_run("c", 20, agent="helper", tokens=100)
    result = e.ToolFinished("c", "helper", "done", usage=(child[1].usage,))
    summary = e.Compacted((), "summarise", 9, 1, (Usage(1000, 1, model="test:b"),), at=DAY_MS)
    await write(store, "s", [prompt("1", at=10), reply(10, 11), result, summary], metadata={"t": "a"})
    await write(store, "s/c", child, parent="s", metadata={"t": "ignored"})
    await store.set_metadata("s", {"t": "b"})
    await write(store, "s", [reply(1, DAY_MS)])
    assert (await store.runs(RunQuery()))[0].input_tokens == 1111
    assert await store.usage(UsageQuery("t")) == [UsageRow("a", 3, 1110, 3, None, 1), UsageRow("b", 1, 1, 1, 0.5, 0.5)]
    assert await tokens(store, "agent") == {"agent": 1011, "helper": 100}
    assert await tokens(store, "model", metadata={"t": "a"}) == {"test:a": 110, "test:b": 1000}
    assert await tokens(store, "day") == {date(1970, 1, 1): 110, date(1970, 1, 2): 1001}
    assert await store.usage(UsageQuery(since_ms=DAY_MS + 1)) == [UsageRow(None, 0, 0, 0, 0, 0)]


async def test_a_fork_inherits_nothing_and_an_import_counts_unless_it_is_counted(store):
    past = whole_run("1", 100)
    await store.create([new("imported", past, created_ms=100), new("copy", past, created_ms=100)])
    await store.create([new("fork", past, created_ms=102)])
    assert [run.session_id for run in await store.runs(RunQuery())] == ["copy", "imported"]
    await write(store, "fork", [e.RunResumed("1", at=200), reply(5, 201)])
    assert (await store.runs(RunQuery()))[0].input_tokens == 5
    await store.create([new("alike", whole_run("another", 100), created_ms=100)])
    assert await tokens(store) == {None: 25}


async def test_deleting_refunds_nothing_and_keeps_only_names(store):
    metadata = {"tenant": "acme-7", "n": 7, "who": "ann@example.com", "title": "hello", "a key": ["x"]}
    await write(store, "s", whole_run("1", 1), metadata=metadata)

    async def groups():
        return [(await store.usage(UsageQuery(key)))[0].group for key in metadata]

    assert await groups() == list(metadata.values())
    await store.delete("s")
    assert await groups() == ["acme-7", 7, None, None, None]
    assert await tokens(store, metadata={"who": "ann@example.com", "a key": ["x"]}) == {None: 10}
    assert await listed(store) == []


async def test_sums_by_day_agree_with_the_requests_themselves(store_url, opened):
    choose, stores = random.Random(3), (opened(store_url), MemoryStore())
    for n in range(12):
        metadata = {key: choose.choice(["a", "b c", 1, None]) for key in choose.sample(["t", "u"], choose.randrange(3))}
        replies = [
            reply(choose.randrange(99), choose.randrange(5 * DAY_MS), choose.choice([0.25] * 40 + [None]), f"m{at % 2}")
            for at in range(50)
        ]
        for store in stores:
            await write(store, str(n), [prompt("1", agent="ab"[n % 2]), *replies], metadata=metadata)
    for _ in range(150):
        since, until = sorted(choose.randrange(12) * DAY_MS // 2 for _ in range(2))
        wanted = {
            key: choose.choice(["a", "b c", 1]) for key in choose.sample(["t", "u"], choose.choice([0, 0, 1, 1, 2]))
        }
        query = UsageQuery(choose.choice([None, "t", "u", "absent", "agent", "model", "day"]), wanted, since, until)
        assert await stores[0].usage(query) == await stores[1].usage(query), query


async def test_no_request_is_lost_or_doubled_while_many_write(store_url, opened):
    stores = [opened(store_url), opened(store_url)]
    commits = [[reply(1, DAY_MS)] * 7] * 12
    await asyncio.gather(*(write(stores[n % 2], str(n), *commits, metadata={"t": "a"}) for n in range(10)))
    assert await tokens(stores[0], "t") == {"a": 840}


async def purged(store, purge):
    session_ids = []
    while (batch := await store.purge(purge)).session_ids:
        session_ids, purge = session_ids + batch.session_ids, replace(purge, after=batch.last)
    return session_ids


@pytest.mark.parametrize("dry_run", [True, False])
async def test_a_purge_takes_only_what_is_idle(store, dry_run):
    def old(name, **more):
        return new(name, **{"updated_ms": 1, "metadata": {"t": "a"}} | more)

    idle = [f"idle{n}" for n in range(60)]
    await store.create([*map(old, idle), old("idle0/c", parent="idle0"), old("other", metadata={"t": "b"})])
    unfinished = [
        old("paused", status="paused", due=Due(None, "a", "1")),
        old("queued", inbox={"k": prompt("1")}, due=Due(1, "a", "1")),
        old("steered", inbox={"k": steer()}),
        old("step"),
    ]
    await store.create([*unfinished, old("step/c", parent="step", status="paused")])
    await store.create([old("recent", updated_ms=100), old("signalled", inbox={"k": e.Signalled("a", "k", at=100)})])
    await store.create([old("p"), old("p/c", parent="p"), old("p/c/c", parent="p/c", updated_ms=100)])
    await store.create([old("leased"), old("q"), old("q/c", parent="q")])
    assert await store.acquire("leased") and await store.acquire("q/c")
    assert await purged(store, Purge(100, {"t": "a"}, dry_run=dry_run)) == idle
    assert (await store.info("idle0/c") is not None) == dry_run
    assert (await purged(store, Purge(100, {"t": "a"}, True, dry_run)))[-4:] == [one.info.id for one in unfinished]
    assert len(await store.sessions(Query())) == (70 if dry_run else 6)


async def test_the_backlog_is_what_nobody_is_working_on(store):
    assert await store.backlog(100) == Backlog(None, 0, 0, 0)
    dues = {"running": 1, "new": 7, "paused": None, "waiting": 200}
    await store.create([new(status, status=status, due=Due(at, "a", "1")) for status, at in dues.items()])
    await store.reserve(Reservation("new", "1", "token"))
    assert await store.acquire("running")
    assert await store.backlog(100) == Backlog(7, 1, 1, 0)


async def test_a_session_whose_background_call_needs_a_person_is_listed_as_paused(store):
    def call(parent, name, status, run_id=e.BACKGROUND_RUN):
        return new(f"{parent}/{name}", parent=parent, status=status, due=Due(None, "a", run_id))

    statuses = {"chat": "finished", "both": "paused", "own": "paused", "quiet": "finished"}
    await store.create([new(name, status=status, metadata={"is": name}) for name, status in statuses.items()])
    await store.create([call("chat", 1, "paused"), call("chat", 2, "paused"), call("both", 1, "paused")])
    await store.create([call("quiet", 1, "waiting"), call("quiet", "step", "paused", "1")])

    async def ids(**filters):
        return [info.id for info in await store.sessions(Query("paused", **filters))]

    assert await ids() == ["own", "both", "chat"]
    assert await ids(after="both") == await ids(metadata={"is": "chat"}) == ["chat"]
    assert (await store.backlog(0)).paused == 3


async def test_a_filter_may_have_many_keys(store):
    metadata = {f"k{n}": n for n in range(100)}
    await write(store, "s", whole_run("1", 1), metadata=metadata)
    await write(store, "nearly", whole_run("2", 1), metadata=metadata | {"k99": 0})
    assert [info.id for info in await store.sessions(Query(metadata=metadata))] == ["s"]
    assert (await listed(store, metadata=metadata), await tokens(store, metadata=metadata)) == (["1"], {None: 10})


async def test_mentions_are_found_in_the_given_families_only(store):
    await store.create(
        [
            new("a", [steer("nothing"), steer("a 100% Refund!")]),
            new("a/child", [steer("A 100% REFUND!")], parent="a"),
            new("b", [steer("a 1000 refund!")], forked_from="a"),
            new("c", [steer("a 100% refund!")]),
        ]
    )
    found = await store.mentions(["a", "b", "gone"], "100% refund!")
    assert sorted(found) == [Mention("a", "a", 2), Mention("a", "a/child", 1)]
    assert await store.mentions([], "refund") == await store.mentions(["a"], "1_0") == []
    assert [info.forked_from for info in await store.sessions(Query())] == [None, "a", None]
