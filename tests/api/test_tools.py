import asyncio
import datetime
import functools
import threading
import uuid
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from perdure import Agent, AgentContext, Allow, Ask, ConfigError, Deny, Hooks, Limits, Message, Rewrite, RunError, tool
from perdure.models import ModelRequest
from tests.api.common import Gate, add, results, said
from tests.support.chat_server import Call, Reply, call


class Size(Enum):
    SMALL = "small"


class Parcel(BaseModel):
    due: datetime.date
    size: Size


def google(city: str, days: int = 1):
    """Get the weather.

    Args:
        city: Where.
    """


def numpy(city: str, days: int = 1):
    """Get the weather.

    Parameters
    ----------
    city : str
        Where.
    """


def sphinx(city: str, days: int = 1):
    """Get the weather.

    :param city: Where.
    """


def field(ctx: AgentContext, city: str = Field(description="Where."), days: int = 1):
    """Get the weather."""


@pytest.mark.parametrize("function", [google, numpy, sphinx, field])
def test_the_schema_comes_from_hints_and_the_docstring(function):
    spec = tool(function).spec
    assert spec.description == "Get the weather."
    assert spec.parameters["required"] == ["city"]
    assert spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "default": 1},
    }


async def answers(serve, tools, *calls, **settings):
    """What the model is told about these calls."""
    server = serve(list(calls), "done")
    assert (await Agent(server.model(), tools=tools, **settings).run("go")).value == "done"
    return results(server.requests[1])


async def test_arguments_arrive_as_their_types(serve):
    def ship(parcel: Parcel, speed: Literal["slow", "fast"] = "slow") -> str:
        return f"{parcel.due.year} {parcel.size.name} {speed}"

    assert await answers(serve, [ship], call("ship", parcel={"due": "2030-01-02", "size": "small"})) == [
        "2030 SMALL slow"
    ]


async def test_methods_partials_and_callables_are_tools(serve):
    class Shop:
        @tool(repeatable=True)
        def stock(self, item: str) -> str:
            return f"{item} in {type(self).__name__}"

        async def __call__(self, n: int) -> int:
            return -n

    tools = [Shop().stock, functools.partial(add, b=10), Shop()]
    calls = call("stock", item="tea"), call("add", a=1), call("Shop", n=2), call("add", a=1, b=0)
    *good, overriding = await answers(serve, tools, *calls)
    assert good == ["tea in Shop", "11", "-2"]
    assert overriding.startswith("Not run")
    assert tool(add)(1, 2) == 3


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (call("add", a="one", b=2), "a: "),
        (call("add", a=1), "b: "),
        (call("add", a=1, b=2, c=3), "c: "),
        (Call("add", '{"a": 1,'), "not valid JSON"),
        (Call("add", "[1, 2]"), "not a JSON object"),
        (Call("add", '{"a":' + "[" * 5000 + "]" * 5000 + "}"), "invalid arguments"),
        (call("subtract"), "The tools are: add"),
    ],
)
async def test_a_bad_call_is_not_run_and_the_model_is_told_why(serve, asked, told):
    (result,) = await answers(serve, [add], asked)
    assert result.startswith("Not run")
    assert told in result


@pytest.mark.parametrize("error", [ValueError("no stock"), SystemExit("no stock"), StopIteration("no stock")])
async def test_an_exception_goes_back_to_the_model(serve, error):
    def order():
        raise error

    (result,) = await answers(serve, [order], call("order"))
    assert "no stock" in result


async def test_a_tool_that_raises_cancellation_does_not_stop_the_run(serve):
    async def order():
        raise asyncio.CancelledError

    assert "unknown" in (await answers(serve, [order], call("order")))[0]


@pytest.mark.parametrize(
    "value", [None, "", b"\xff", {1: {2}}, float("nan"), object(), "a\0\ud800", [], 10**5000], ids=type
)
async def test_any_return_value_makes_a_valid_request(serve, value):
    (result,) = await answers(serve, [tool(lambda: value, name="give")], call("give"))
    assert "Error" not in result


async def test_fifty_blocking_calls_run_at_once(serve):
    everyone = threading.Barrier(50)

    def meet(n: int) -> int:
        everyone.wait(20)
        return n

    assert await answers(serve, [meet], *(call("meet", n=n) for n in range(50))) == [str(n) for n in range(50)]


async def test_parallel_calls_are_capped_and_shown_in_call_order(serve):
    running, most = set(), []

    async def work(n: int) -> int:
        running.add(n)
        most.append(len(running))
        await asyncio.sleep(0.002 * (6 - n))
        running.remove(n)
        return n

    calls = [call("work", n=n) for n in range(6)]
    assert await answers(serve, [work], *calls, limits=Limits(max_parallel_calls=2)) == list("012345")
    assert max(most) == 2


async def test_tools_used_are_in_call_order_whichever_finishes_first(serve):
    second_is_done = asyncio.Event()

    async def work(n: int) -> int:
        await second_is_done.wait() if n == 1 else second_is_done.set()
        return n

    output = await Agent(serve([call("work", n=1), call("work", n=2)], "done").model(), tools=[work]).run("go")
    assert [used.output for used in output.tools_used] == [1, 2]


async def test_a_timeout_tells_only_its_own_call(serve):
    told = threading.Event()

    @tool(timeout=0.05)
    def slow(ctx):
        while not ctx.is_interrupted():
            told.wait(0.005)
        told.set()

    async def patient(ctx) -> bool:
        await asyncio.to_thread(told.wait)
        return ctx.is_interrupted()

    first, second = await answers(serve, [slow, patient], call("slow"), call("patient"))
    assert "Outcome unknown" in first
    assert "timed out after 0.05 s" in first
    assert second == "false"


async def test_a_large_result_is_cut_and_can_be_paged_through(serve):
    text = "".join(f"{n:07}\n" for n in range(200_000))

    def script(body):
        match results(body):
            case []:
                return call("dump")
            case [cut]:
                return call("read_result", id=cut.split('id="')[1].split('"')[0], offset=800_000)
        return "done"

    server = serve(script)
    output = await Agent(server.model(), tools=[tool(lambda: text, name="dump")]).run("go")
    cut, page = results(server.requests[-1])
    assert len(cut) <= 50_000
    assert cut.startswith("0000000\n")
    assert cut.endswith("0199999\n")
    assert page.startswith("0100000\n")
    assert output.tools_used[0].output == text


@pytest.mark.parametrize(
    ("limits", "name", "requests"),
    [
        (Limits(max_turns=3), "max_turns", 3),
        (Limits(), "max_turns", 100),
        (Limits(max_tokens=250), "max_tokens", 3),
        (Limits(max_tool_calls=2), "max_tool_calls", 3),
    ],
)
async def test_a_limit_ends_the_run_and_is_named(serve, limits, name, requests):
    server = serve(lambda _: Reply(calls=[call("add", a=1, b=1)], usage=(90, 10)))
    with pytest.raises(RunError, match=name) as failure:
        await Agent(server.model(), tools=[add], limits=limits).run("go")
    assert failure.value.output.metadata["perdure.limit"] == name
    assert len(server.requests) == requests


async def test_the_time_limit_stops_a_running_tool(serve):
    gate = Gate()
    with pytest.raises(RunError, match="max_seconds"):
        await Agent(serve(call("wait")).model(), tools=[gate.wait], limits=Limits(max_seconds=1)).run("go")
    assert gate.cancelled


async def test_before_tool_allows_denies_rewrites_and_asks(serve):
    verdicts = {1: Allow(), 2: Deny("too much"), 3: Rewrite({"a": 30, "b": 0}), 4: Ask("why?"), 5: None}
    asked = []
    server = serve([call("add", a=a, b=0) for a in verdicts], "done")
    hooks = Hooks(before_tool=lambda ctx, call: verdicts.get(call.arguments["a"]))
    agent = Agent(server.model(), tools=[tool(add, approval=lambda a: a in (1, 5))], hooks=hooks)
    await agent.run("go", approve=lambda pending: asked.append((pending.arguments["a"], pending.reason)) or True)
    assert results(server.requests[1]) == ["1", "Not run: the call was denied: too much.", "30", "4", "5"]
    assert asked == [(4, "why?"), (5, "")]


async def test_after_tool_replaces_a_result_and_withholds_it_if_it_fails(serve):
    def redact(ctx, call, output):
        if call.arguments["a"] == 2:
            raise RuntimeError("broken")
        return "hidden" if call.arguments["a"] else None

    calls = [call("add", a=a, b=770) for a in range(3)]
    kept, hidden, withheld = await answers(serve, [add], *calls, hooks=Hooks(after_tool=redact))
    assert (kept, hidden) == ("770", "hidden")
    assert "772" not in withheld


async def test_before_model_changes_the_request_and_not_the_journal(serve):
    def remind(ctx, request):
        return ModelRequest([*request.messages, Message.user("Mind the time.")], "Changed.", request.tools)

    server = serve(call("add", a=1, b=1), "done")
    await Agent(server.model(), tools=[add], hooks=Hooks(before_model=remind)).run("go")
    assert [text for _, text in said(server.requests[1])].count("Mind the time.") == 1
    assert said(server.requests[1])[0] == ("system", "Changed.")


async def test_a_before_tool_hook_that_fails_lets_nothing_run(serve):
    ran = []
    agent = Agent(
        serve(call("act")).model(),
        tools=[tool(lambda: ran.append(1), name="act")],
        hooks=Hooks(before_tool=lambda *_: 1 / 0),
    )
    with pytest.raises(RunError, match="ZeroDivisionError"):
        await agent.run("go")
    assert not ran


def test_a_parameter_that_is_not_data_is_refused():
    def query(lock: threading.Thread): ...

    with pytest.raises(ConfigError, match=r"ctx\.deps"):
        Agent("openai:x", tools=[query])


class Payment(BaseModel):
    amount: float
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)


@pytest.mark.parametrize(("again", "status"), [(10.0, "paused"), ("10", "paused"), (11, "finished")])
async def test_a_repeat_is_known_despite_a_fresh_default_and_another_spelling(serve, again, status):
    @tool(timeout=0.01)
    async def pay(payments: list[Payment]):
        await asyncio.sleep(5)

    server = serve(call("pay", payments=[{"amount": 10}]), call("pay", payments=[{"amount": again}]), "done")
    assert (await Agent(server.model(), tools=[pay]).run("go")).status == status


async def test_the_model_is_told_what_failed_in_a_task_group(serve):
    async def fetch():
        raise ExceptionGroup("unhandled errors in a TaskGroup", [KeyError("a"), OSError("b")])

    server = serve(call("fetch"), "done")
    await Agent(server.model(), tools=[fetch]).run("go")
    assert results(server.requests[-1]) == ["KeyError: 'a'; OSError: b"]


async def test_an_approved_call_keeps_its_fresh_defaults_secrets_and_converted_values(serve):
    class Transfer(Payment):
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
        pin: SecretStr

    @tool(approval=True)
    def pay(transfers: list[Transfer]) -> str:
        return f"{transfers[0].cents} {transfers[0].pin.get_secret_value()} {transfers[0].reference}"

    shown, server = [], serve(call("pay", transfers=[{"amount": 1, "cents": 2, "pin": "1234"}]), "done")
    await Agent(server.model(), tools=[pay]).run("go", approve=lambda call: shown.append(call.arguments) or True)
    assert results(server.requests[-1]) == [f"200 1234 {shown[0]['transfers'][0]['reference']}"]


async def test_a_default_need_not_be_json(serve):
    def frame(marker: bytes = b"\xff") -> int:
        return marker[0]

    output = await Agent(serve(call("frame"), "done").model(), tools=[frame]).run("go")
    assert output.tools_used[0].output == 255


def test_a_generator_is_refused_since_its_body_would_never_run():
    def lines():
        yield "one"

    async def more_lines():
        yield "two"

    for function in (lines, more_lines):
        with pytest.raises(ConfigError, match="cannot yield"):
            tool(function)
