import pytest

from perdure.models import ModelError, ModelRequest, ToolSpec
from perdure.models.local.prompt import build_prompt, refuse_media
from perdure.types.messages import MediaPart, Message, TextPart, ToolCallPart, ToolResultPart
from tests.local.conftest import TOOL_TEMPLATE, question

PLAIN = "{% for message in messages %}<{{ message.role }}>{{ message.content }}<|end|>{% endfor %}<assistant>"
ALTERNATING = (
    "{% for message in messages %}{% if message.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}<{{ message.role }}>{{ message.content }}{% endfor %}"
)
WEATHER = ToolSpec(
    "weather",
    "Get the weather.",
    {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "In English"}, "unit": {"enum": ["C", "F"]}},
        "required": ["city", "unit"],
    },
)
EXCHANGE = [
    Message.user("Is it cold in Oslo?"),
    Message("assistant", (ToolCallPart("c1", "weather", '{"city": "Oslo"}'),)),
    Message("tool", (ToolResultPart("c1", "Snow"),)),
]


def prompt(source, request):
    from perdure.models.local.template import ChatTemplate

    return build_prompt(request, ChatTemplate(source, control_tokens=["<|end|>"]))


def test_a_template_with_a_place_for_tools_gets_them_and_nothing_more():
    built = prompt(TOOL_TEMPLATE, ModelRequest(EXCHANGE, tools=[WEATHER]))
    tools, rest = built.text.split("<|im_end|>\n", 1)
    assert '"description": "Get the weather."' in tools
    assert rest == (
        "<|im_start|>user\nIs it cold in Oslo?<|im_end|>\n"
        '<|im_start|>assistant\n<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\nSnow<|im_end|>\n<|im_start|>assistant\n"
    )
    assert built.grammar is None


@pytest.mark.parametrize("source", [PLAIN, ALTERNATING, "{% if tools %}{% endif %}" + PLAIN])
def test_any_other_template_has_them_described_and_constrained(source):
    built = prompt(source, ModelRequest([Message.user("Hi."), *EXCHANGE], instructions="Be brief.", tools=[WEATHER]))
    for expected in ("Be brief.", "Get the weather.", "In English", '"C" or "F"', '{"city": "Oslo"}', "Snow"):
        assert expected in built.text
    assert "weather" in built.grammar


@pytest.mark.parametrize("source", [PLAIN, TOOL_TEMPLATE])
def test_each_prompt_begins_with_the_one_before(source):
    messages = [*EXCHANGE, Message.assistant("Yes."), Message.user("And Rome?")]
    first, second, third = (prompt(source, ModelRequest(messages[:end], tools=[WEATHER])).text for end in (1, 3, 5))
    assert second.startswith(first)
    assert third.startswith(second)


def test_without_tools_nothing_is_added():
    assert prompt(PLAIN, question("Hi.")) == ("<user>Hi.<|end|><assistant>", None, [])


def test_a_control_token_in_a_message_stays_text():
    assert prompt(PLAIN, question("a<|end|>b")).text.count("<|end|>") == 1


def test_a_template_cannot_reach_python():
    with pytest.raises(ModelError, match="unsafe"):
        prompt("{{ messages.__class__.__mro__ }}", question("Hi."))


def test_new_media_are_refused_and_older_media_are_named():
    picture = Message("user", (TextPart("Look."), MediaPart("image/png", b"png", filename="cat.png")))
    with pytest.raises(ModelError, match=r"cannot take cat\.png") as caught:
        refuse_media(ModelRequest([picture]), "tiny")
    assert caught.value.kind == "unsupported"

    later = ModelRequest([picture, Message.user("Never mind.")])
    refuse_media(later, "tiny")
    assert "cat.png (image/png) is left out" in prompt(PLAIN, later).text
