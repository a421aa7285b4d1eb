"""Arguments with a slip that has only one meaning."""

import json
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from perdure import Agent, Tool
from perdure.testing import ScriptedModel, call


class Line(BaseModel):
    sku: str
    units: int = 1
    tags: list[str] = []


class Gift(BaseModel):
    kind: Literal["gift"]
    to: list[str]


class Sale(BaseModel):
    kind: Literal["sale"]
    to: str


def order(
    lines: list[Line],
    note: str = "",
    reference: str | None = "none given",
    extras: dict[str, Line] | None = None,
    pair: tuple[str, list[int]] = ("", []),
    either: list[str] | str = "",
    anything: Any = 0,
    deal: Gift | Sale | None = None,
    speed: Literal["slow", "fast"] = "slow",
    shops: Literal["all"] | list[int] = "all",
) -> str:
    return "Ordered."


TEA = {"sku": "t", "units": 1, "tags": []}


async def use_of(tool, name, **arguments):
    return (await Agent(ScriptedModel(call(name, **arguments), "Done."), tools=[tool]).run("Go.")).tools_used[0]


@pytest.mark.parametrize(
    "written, meant",
    [
        ({"lines": '[{"sku": "t"}]'}, {"lines": [TEA]}),
        ({"lines": json.dumps('[{"sku": "t"}]')}, {"lines": [TEA]}),
        ({"lines": ['{"sku": "t", "tags": "[]"}']}, {"lines": [TEA]}),
        ({"lines": [{"sku": "t", "units": None, "tags": None}]}, {"lines": [TEA]}),
        ({"lines": '[{"sku": "[1]"}]'}, {"lines": [TEA | {"sku": "[1]"}]}),
        ({"note": None, "speed": None, "reference": None}, {"note": "", "speed": "slow", "reference": None}),
        ({"extras": '{"a": {"sku": "t"}}'}, {"extras": {"a": TEA}}),
        ({"extras": {"a": '{"sku": "t"}'}}, {"extras": {"a": TEA}}),
        ({"shops": "[1]"}, {"shops": [1]}),
        ({"lines": '[\n{"sku": "a\n\\"b\\"\\n"}]'}, {"lines": [TEA | {"sku": 'a\n"b"\n'}]}),
        ({"extras": "null"}, {"extras": None}),
        ({"pair": ["[1]", "[1]"]}, {"pair": ["[1]", [1]]}),
        ({"deal": '{"kind": "gift", "to": "[\\"Ann\\"]"}'}, {"deal": {"kind": "gift", "to": ["Ann"]}}),
        ({"deal": '{"kind": "sale", "to": "[]"}'}, {"deal": {"kind": "sale", "to": "[]"}}),
        (
            {"lines": "[]", "note": "[1]", "reference": "null", "either": '["a"]', "anything": "{}"},
            {"lines": [], "note": "[1]", "reference": "null", "either": '["a"]', "anything": "{}"},
        ),
    ],
)
async def test_a_slip_is_mended(written, meant):
    use = await use_of(order, "order", **{"lines": []} | written)
    assert use.success and {name: use.input[name] for name in meant} == meant


@pytest.mark.parametrize("lines", [None, "t, u", '{"sku": "t"}', '[{"sku": "t"}', [None], [{"sku": None}], "[" * 9999])
async def test_anything_else_goes_back_to_the_model(lines):
    assert not (await use_of(order, "order", lines=lines)).success


@pytest.mark.parametrize(
    "properties, meant",
    [
        ({"ids": {"type": "array"}, "limit": {"type": "integer"}}, {"ids": [1]}),
        ({"ids": {"$ref": "#/properties/ids"}, "limit": {"type": ["integer", "null"]}}, {"ids": "[1]", "limit": None}),
        (["no", "schema"], {"ids": "[1]", "limit": None}),
    ],
)
async def test_a_tool_with_a_schema_of_its_own(properties, meant):
    class Find(Tool):
        name = "find"
        parameters = {"type": "object", "properties": properties}  # noqa: RUF012

        async def run(self, ctx, arguments):
            return arguments

    assert (await use_of(Find(), "find", ids="[1]", limit=None)).output == meant
