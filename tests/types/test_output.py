import dataclasses
import pickle
import time

import pytest

from perdure import (
    AgentOutput,
    ConfigError,
    OutputContent,
    ReasoningStep,
    ReasoningStepType,
    RunError,
    TokenUsage,
    ToolUsage,
)
from perdure.models import Usage


def test_an_output_with_every_detail():
    before = time.time() * 1000
    step = ReasoningStep(ReasoningStepType.THOUGHT, "Need to query the database", 1)
    output = (
        AgentOutput.text("Analysis complete")
        .with_duration(250)
        .with_metadata("model", "gpt-4o")
        .with_tool_usage(ToolUsage.succeeded("database_query", {"query": "SELECT * FROM data"}, {"rows": 42}, 100))
        .with_reasoning_step(step)
        .with_token_usage(TokenUsage(150, 75))
    )
    assert (output.to_text(), output.duration_ms, len(output.tools_used)) == ("Analysis complete", 250, 1)
    assert before - 1 <= step.timestamp_ms <= time.time() * 1000 + 1
    assert output.to_dict() == {
        "content": {"Text": "Analysis complete"},
        "metadata": {"model": "gpt-4o"},
        "tools_used": [
            {
                "name": "database_query",
                "input": {"query": "SELECT * FROM data"},
                "output": {"rows": 42},
                "success": True,
                "error": None,
                "duration_ms": 100,
            }
        ],
        "reasoning_steps": [
            {
                "step_type": "Thought",
                "content": "Need to query the database",
                "step_number": 1,
                "timestamp_ms": step.timestamp_ms,
            }
        ],
        "duration_ms": 250,
        "token_usage": {"prompt_tokens": 150, "completion_tokens": 75, "total_tokens": 225},
    }


def test_the_three_constructors():
    outputs = [
        AgentOutput.text("Task completed successfully"),
        AgentOutput.json({"status": "success", "result": 42}),
        AgentOutput.error("Invalid input format"),
    ]
    assert [(output.as_text(), output.to_text(), output.is_error(), output.status) for output in outputs] == [
        ("Task completed successfully", "Task completed successfully", False, "finished"),
        (None, '{"status":"success","result":42}', False, "finished"),
        (None, "Error: Invalid input format", True, "failed"),
    ]


@pytest.mark.parametrize(
    ("content", "text", "json", "wire"),
    [
        (OutputContent.text("a"), "a", "a", {"Text": "a"}),
        (OutputContent.texts(["a", "b"]), "a\nb", ["a", "b"], {"Texts": ["a", "b"]}),
        (OutputContent.json(None), "null", None, {"Json": None}),
        (OutputContent.binary(b"a\xff"), "a\ufffd", {"binary": "Yf8="}, {"Binary": [97, 255]}),
        (OutputContent.stream(), "[STREAM]", {"stream": True}, "Stream"),
        (OutputContent.error("why"), "Error: why", {"error": "why"}, {"Error": "why"}),
        (OutputContent.empty(), "", None, "Empty"),
    ],
)
def test_each_content_converts(content, text, json, wire):
    assert (content.to_text(), content.to_json(), content.to_dict()) == (text, json, wire)


def test_builders_leave_the_original_alone():
    first, second = (ToolUsage.failure(name, {}, "no", 1) for name in "ab")
    one, two = (ReasoningStep(ReasoningStepType.custom("plan"), "", number) for number in (1, 2))
    original = AgentOutput.text("Result").with_tool_usage(first).with_reasoning_step(one)
    wire = original.to_dict()

    tagged = original.with_metadata("source", "database").with_metadata("confidence", 0.95)
    assert tagged.metadata == {"source": "database", "confidence": 0.95}
    assert original.with_duration(150).duration_ms == 150
    assert original.with_tool_usage(second).tools_used == [first, second]
    assert original.with_tools_used([second]).tools_used == [second]
    assert original.with_reasoning_step(two).reasoning_steps == [one, two]
    assert original.with_reasoning_steps([two]).reasoning_steps == [two]
    assert original.to_dict() == wire
    with pytest.raises(dataclasses.FrozenInstanceError):
        original.duration_ms = 1


def test_small_values():
    assert ToolUsage.failure("search", {}, "down", 5) == ToolUsage("search", {}, None, False, "down", 5)
    assert TokenUsage() == TokenUsage(0, 0, 0)
    assert TokenUsage(1, 2, 10).total_tokens == 10
    assert ReasoningStepType.FINAL_ANSWER.to_dict() == "FinalAnswer"
    assert ReasoningStepType.custom("Thought").to_dict() == {"Custom": "Thought"}
    assert ReasoningStepType.custom("Thought") != ReasoningStepType.THOUGHT


def test_value_is_the_parsed_answer_or_else_the_content():
    assert AgentOutput.text("hi").value == "hi"
    assert AgentOutput.json([1]).value == [1]
    assert AgentOutput[int]().value == ""
    assert AgentOutput(OutputContent.text("null"), parsed=None).with_duration(1).value is None
    assert pickle.loads(pickle.dumps(AgentOutput.text("hi"))).value == "hi"


@pytest.mark.parametrize("status", ["paused", "interrupted", "failed"])
def test_an_unfinished_run_has_no_value_even_after_a_round_trip(status):
    output = AgentOutput.from_dict(AgentOutput.text("so far").with_metadata("perdure.status", status).to_dict())
    with pytest.raises(RunError, match=status) as raised:
        _ = output.value
    assert (output.status, raised.value.output) == (status, output)


def test_a_failed_run_raises_its_own_message():
    with pytest.raises(RunError, match=r"^the key was refused$"):
        _ = AgentOutput.error("the key was refused").value


def test_usage_gives_the_cost_and_stays_off_the_wire():
    plain = AgentOutput.text("hi")
    priced = dataclasses.replace(plain, usage=(Usage(1, 1, cost=0.25), Usage(1, 1, cost=0.5)), parsed=object())
    assert (plain.cost, priced.cost) == (None, 0.75)
    assert (priced, priced.to_dict(), repr(priced)) == (plain, plain.to_dict(), repr(plain))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AgentOutput("hi"), r"AgentOutput\.text"),
        (lambda: AgentOutput().with_metadata("when", object()), r"metadata\.when"),
        (lambda: AgentOutput().with_metadata("perdure.status", "done"), "finished, paused"),
        (lambda: AgentOutput().with_duration(0.25), "duration_ms"),
    ],
)
def test_what_could_not_be_read_back_is_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
