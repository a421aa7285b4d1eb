"""`output=` together with tools, natively and by a tool, and the schemas that each provider is sent."""

import json
from datetime import date
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from perdure import Agent
from tests.models.common import SUMS, add, calls_run, failure_of
from tests.support.strict import Say, error


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    born: date | None = None


class Home(BaseModel):
    title: str = Field(max_length=20, pattern="^[A-Z]")  # a name that is also a keyword
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


HOME = {"title": "Mine", "pets": [{"kind": "cat", "lives": 3}, {"kind": "dog", "born": "2020-02-29"}]}
LEAF = {"label": "leaf", "children": []}
TYPES = {
    "unions": (Home, HOME),
    "recursive": (Tree, {"label": "a", "children": [{"label": "b", "children": [{"label": "c", "children": [LEAF]}]}]}),
    "list": (list[int], [1, 2]),
    "mapping": (dict[str, float], {"a": 1.5}),
    "tuple": (tuple[int, str], [1, "a"]),
    "optional": (Cat | None, None),
    "anything": (list[Any], [1, "a", None]),
}


def native_schema(body):
    format = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format")
    format = format or body.get("output_config", {}).get("format") or {}
    return format.get("schema") or body.get("generationConfig", {}).get("responseJsonSchema")


def answering(value, native):
    return Say(json.dumps(value)) if native else Say(calls=[("final_answer", value)])


@pytest.mark.parametrize("native", [True, False], ids=["native", "by tool"])
@pytest.mark.parametrize("name", TYPES)
async def test_a_typed_answer_after_a_tool_call(server, protocol, name, native):
    kind, value = TYPES[name]
    written = value if kind is Home else {"value": value}
    server.script(SUMS, answering(written, native))
    output = await Agent(server.model(protocol, native_output=native), tools=[add], output=kind).run("Go.")
    assert output.value == TypeAdapter(kind).validate_python(value)
    assert calls_run(output) == [(0, 1), (1, 2)]
    body = server.last.body
    assert ("final_answer" in json.dumps(body["tools"])) is not native
    if schema := native_schema(body):
        jsonschema.validate(written, schema)  # fitting it to the provider has not ruled out a right answer
    elif native:
        assert protocol == "anthropic" and "matching this schema" in body["system"][0]["text"]


async def test_a_known_model_is_asked_natively_and_an_unknown_one_by_a_tool(server, protocol):
    server.script(answering(HOME, True), answering(HOME, False))
    await Agent(server.model(protocol), output=Home).run("Go.")
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(HOME | {"pets": [{"kind": "fish"}]}, native_schema(server.last.body))
    await Agent(server.model(protocol, "unheard-of"), output=Home).run("Go.")
    assert native_schema(server.last.body) is None


@pytest.mark.parametrize("native", [True, False], ids=["native", "by tool"])
async def test_an_invalid_answer_goes_back_a_bounded_number_of_times(server, protocol, native):
    model, wrong = server.model(protocol, native_output=native), answering(HOME | {"title": "lower"}, native)
    server.script(wrong, Say("In prose."), answering(HOME, native))
    assert (await Agent(model, output=Home).run("Go.")).value.title == "Mine"
    assert "should match pattern" in json.dumps(server.exchanges[1].history)
    server.otherwise = wrong
    assert "max_output_attempts" in str(await failure_of(model, output=Home))
    assert len(server.exchanges) == 6


@pytest.mark.parametrize(
    "protocol, complaint",
    [
        ("chat", "This response_format type is unavailable now"),
        ("responses", "Invalid schema for response_format 'output'"),
        ("anthropic", "The compiled grammar is too large, which would cause performance issues."),
        ("anthropic", "Schemas contains too many parameters with union types"),
        ("gemini", "Invalid value at 'generation_config.response_json_schema'"),
    ],
)
async def test_a_schema_that_the_provider_refuses_is_put_into_words(server, protocol, complaint):
    server.script(error(400, complaint), answering(HOME, True))
    assert (await Agent(server.model(protocol), output=Home).run("Go.")).value.title == "Mine"
    assert native_schema(server.last.body) is None and "matching this schema" in json.dumps(server.last.body)


async def test_a_tool_with_references_and_unions_in_its_arguments(server, protocol):
    def register(home: Home, tree: Tree | None = None) -> str:
        return home.title

    server.script(Say(calls=[("register", {"home": HOME, "tree": LEAF})]))
    assert (await Agent(server.model(protocol), tools=[register]).run("Go.")).tools_used[0].success
    if protocol == "gemini":
        [function] = server.last.body["tools"][0]["functionDeclarations"]
        jsonschema.validate({"home": HOME, "tree": LEAF}, function["parametersJsonSchema"])
