import base64
import json

import pytest

from perdure import Agent, AgentInput, AgentOutput
from perdure.outputs import MediaOutputModel
from tests.support.chat_server import call

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
ENCODED = base64.b64encode(PNG).decode()
DATA_URL = f"data:image/png;base64,{ENCODED}"


def images(body):
    parts = [
        part for message in body["messages"] if isinstance(message["content"], list) for part in message["content"]
    ]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (AgentInput.text("Hello"), "Hello"),
        (AgentInput.texts(["One", "Two"]), "One\nTwo"),
        (AgentInput.json([1, None]), "[1,null]"),
        (AgentInput.map({"city": "Łódź"}), '{"city":"Łódź"}'),
        (AgentInput.binary(b"plain text"), "plain text"),
        (AgentInput.multimodal([{"type": "text", "content": "Only words"}]), "Only words"),
        (AgentInput.empty(), "(no input)"),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
async def test_every_variant_can_be_sent_and_the_output_travels_as_json(serve, given, sent):
    server = serve("Got it")
    output = await Agent(server.model()).run(given)
    assert server.requests[0]["messages"] == [{"role": "user", "content": sent}]
    assert AgentOutput.from_dict(json.loads(json.dumps(output.to_dict()))) == output
    assert (output.as_text(), output.metadata) == ("Got it", {})


@pytest.mark.parametrize(
    "given",
    [
        AgentInput.binary(PNG),
        AgentInput.multimodal([{"type": "text", "content": "Look"}, {"type": "image_url", "url": DATA_URL}]),
        AgentInput.multimodal([{"type": "image_url", "image_url": {"url": DATA_URL}}]),
    ],
    ids=["binary", "flat part", "OpenAI part"],
)
async def test_an_image_in_the_input_arrives_as_an_image(serve, given):
    server = serve("A chart")
    await Agent(server.model()).run(given)
    assert images(server.requests[0]) == [DATA_URL]


async def test_an_image_from_a_tool_arrives_as_an_image(serve):
    def screenshot() -> MediaOutputModel:
        return MediaOutputModel(media_type="image/png", base64_data=ENCODED)

    server = serve(call("screenshot"), "A chart")
    await Agent(server.model(), tools=[screenshot]).run("Look")
    assert images(server.requests[1]) == [DATA_URL]
