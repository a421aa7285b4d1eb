"""Settings, presets and media, as they arrive at the server."""

import base64
import json

import pytest

from perdure import Agent, AgentInput, ConfigError, Runtime
from perdure.models import OpenAIChat
from perdure.models.presets import PRESETS
from perdure.outputs import MediaOutputModel
from tests.models.common import PDF, PNG, SUMS, WAV, add, failure_of
from tests.support.strict import KEY, MODELS, Say


def values_in(value):
    yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from values_in(item)


def b64(data):
    return base64.b64encode(data).decode()


PNG_URL, PDF_URL = f"data:image/png;base64,{b64(PNG)}", f"data:application/pdf;base64,{b64(PDF)}"
IMAGE = {
    "chat": {"type": "image_url", "image_url": {"url": PNG_URL}},
    "responses": {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
    "anthropic": {"type": "base64", "media_type": "image/png", "data": b64(PNG)},
    "gemini": {"inlineData": {"mimeType": "image/png", "data": b64(PNG)}},
}
DOCUMENT = {
    "chat": {"type": "file", "file": {"filename": "document.pdf", "file_data": PDF_URL}},
    "responses": {"type": "input_file", "filename": "document.pdf", "file_data": PDF_URL},
    "anthropic": {"type": "base64", "media_type": "application/pdf", "data": b64(PDF)},
    "gemini": {"inlineData": {"mimeType": "application/pdf", "data": b64(PDF)}},
}
AUDIO = {
    "chat": {"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}},
    "gemini": {"inlineData": {"mimeType": "audio/wav", "data": b64(WAV)}},
}
INPUTS = {
    "binary": AgentInput.binary(PNG),
    "multimodal": AgentInput.multimodal([{"type": "text", "content": "What?"}, {"type": "image_url", "url": PNG_URL}]),
    "openai part": AgentInput.multimodal([{"type": "image_url", "image_url": {"url": PNG_URL}}]),
}


@pytest.mark.parametrize("form", INPUTS)
async def test_an_image_in_a_prompt_arrives_as_an_image(server, protocol, form):
    await Agent(server.model(protocol)).run(INPUTS[form])
    assert IMAGE[protocol] in values_in(server.last.history)


async def run_tool_that_returns(server, protocol, data):
    def fetch() -> MediaOutputModel:
        return MediaOutputModel.from_bytes(data)

    server.script(Say(calls=[("fetch", {}), *SUMS.calls]))
    await Agent(server.model(protocol), tools=[fetch, add]).run("Fetch it.")


@pytest.mark.parametrize("data, forms", [(PNG, IMAGE), (PDF, DOCUMENT)], ids=["image", "pdf"])
async def test_a_tools_media_arrive_as_media(server, protocol, data, forms):
    await run_tool_that_returns(server, protocol, data)
    assert forms[protocol] in values_in(server.last.history)
    assert json.dumps(server.last.body).count(b64(data)) == 1  # and not as text too


async def test_a_pdf_and_an_image_url(server, protocol):
    await Agent(server.model(protocol)).run(PDF)
    assert DOCUMENT[protocol] in values_in(server.last.history)
    url = f"{server.url}/cat.png"
    await Agent(server.model(protocol)).run(AgentInput.multimodal([{"type": "image_url", "url": url}]))
    assert url in values_in(server.last.history)


async def test_audio_is_sent_or_refused_by_name_and_the_session_goes_on(server, protocol):
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(protocol)))
        run = await session.send(WAV)
        if protocol in AUDIO:
            await run.output()
            assert AUDIO[protocol] in values_in(server.last.history)
            return
        with pytest.raises(Exception, match="cannot take audio/wav"):
            await run.output()
        assert (await (await session.send("Never mind.")).output()).to_text() == "Done."


async def test_a_tools_media_that_the_model_cannot_take_become_a_note(server):
    await run_tool_that_returns(server, "anthropic", WAV)
    assert "cannot take it: audio/wav" in json.dumps(server.last.history)


async def test_the_media_option_narrows_what_is_sent(server):
    assert "cannot take image/png" in str(await failure_of(server.model("chat", media=()), PNG))


SAMPLING = {
    "chat": {"temperature": 0, "top_p": 0.5, "max_completion_tokens": 99, "stop": ["END"]},
    "responses": {"temperature": 0, "top_p": 0.5, "max_output_tokens": 99},
    "anthropic": {"temperature": 0, "top_p": 0.5, "max_tokens": 99, "stop_sequences": ["END"]},
    "gemini": {"temperature": 0, "topP": 0.5, "maxOutputTokens": 99, "stopSequences": ["END"]},
}
KEY_HEADERS = {"anthropic": ("x-api-key", KEY), "gemini": ("x-goog-api-key", KEY)}


async def test_sampling_and_the_output_limit(server, protocol):
    server.is_strict = protocol != "anthropic"  # whose SDK no longer has the sampling that its older models take
    stop = () if protocol == "responses" else ["END"]
    await Agent(server.model(protocol, temperature=0, top_p=0.5, max_output_tokens=99, stop=stop)).run("Hi")
    assert SAMPLING[protocol].items() <= server.last.body.get("generationConfig", server.last.body).items()


async def test_extra_headers_and_fields(server):
    server.is_strict = False
    extra = {"tools": [{"type": "web_search"}], "reasoning": {"summary": None, "mode": "pro"}, "include": None}
    model = server.model("responses", headers={"X-Team": "red"}, extra_body=extra)
    await Agent(model, tools=[add], thinking_level="high").run("Hi")
    body = server.last.body
    assert server.last.http.headers["x-team"] == "red"
    assert [tool["type"] for tool in body["tools"]] == ["function", "web_search"]
    assert body["reasoning"] == {"effort": "high", "mode": "pro"} and "include" not in body


@pytest.mark.parametrize(
    "protocol, prefix, url_variable, key_variable",
    [
        ("chat", "openai-chat", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
        ("responses", "openai", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
        ("anthropic", "anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
        ("gemini", "gemini", "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
    ],
)
async def test_a_model_string_and_the_vendors_variables(
    server, monkeypatch, protocol, prefix, url_variable, key_variable
):
    monkeypatch.setenv(url_variable, f"{server.url}{MODELS[protocol][2]}/")
    monkeypatch.setenv(key_variable, f"{KEY}\r\n")
    await Agent(f"{prefix}:some-model").run("Hi")
    header, value = KEY_HEADERS.get(protocol, ("authorization", f"Bearer {KEY}"))
    assert (server.last.protocol, server.last.http.headers[header]) == (protocol, value)
    assert KEY not in str(server.last.http.url)


@pytest.mark.parametrize("level", ["off", "minimal", "low", "medium", "high", "xhigh", "max"])
async def test_every_thinking_level_is_valid(server, protocol, level):
    for name in {"anthropic": [None, "claude-opus-5-5"], "gemini": [None, "gemini-2.5-pro"]}.get(protocol, [None]):
        await Agent(server.model(protocol, name)).run("Hi")
        await Agent(server.model(protocol, name), thinking_level=level).run("Hi")
        assert server.last.body != server.exchanges[-2].body


@pytest.mark.parametrize(
    "protocol, name, level, expected",
    [
        ("chat", "gpt-5", "off", "minimal"),
        ("chat", "gpt-5.4", "off", "none"),
        ("responses", "o3", "minimal", {"effort": "low", "summary": "auto"}),
        ("anthropic", "claude-sonnet-4-5", "medium", {"type": "enabled", "budget_tokens": 8192}),
        ("anthropic", "claude-opus-4-8", "off", {"type": "disabled"}),
        ("anthropic", "claude-sonnet-5-5", "off", {"type": "between_tools"}),
        ("anthropic", "claude-opus-5-5", "off", {"effort": "low"}),
        ("anthropic", "claude-opus-5-5", "max", {"effort": "max"}),
        ("responses", "gpt-6.2-sol", "off", {"effort": "low"}),
        ("responses", "gpt-6.2-sol", "xhigh", {"effort": "xhigh", "summary": "auto"}),
        ("gemini", "gemini-2.5-flash", "max", {"thinkingBudget": 24_576, "includeThoughts": True}),
        ("gemini", "gemini-2.5-flash", "off", {"thinkingBudget": 0}),
        ("gemini", "gemini-3-pro-preview", "high", {"thinkingLevel": "HIGH", "includeThoughts": True}),
    ],
)
async def test_a_level_in_each_models_own_terms(server, protocol, name, level, expected):
    await Agent(server.model(protocol, name), thinking_level=level).run("Hi")
    assert expected in values_in(server.last.body)


async def test_a_model_that_does_not_think_is_not_asked_to(server):
    await Agent(server.model("responses", "gpt-4o"), thinking_level="high").run("Hi")
    assert not server.last.body.keys() & {"reasoning", "include"}


@pytest.mark.parametrize("preset", PRESETS)
async def test_every_preset_runs_a_tool_loop(server, monkeypatch, preset):
    monkeypatch.setenv(PRESETS[preset].url_variables[0], f"{server.url}/v1")
    monkeypatch.setenv(PRESETS[preset].key_variables[0], KEY)
    server.script(SUMS)
    assert len((await Agent(f"{preset}:name:with-colon", tools=[add]).run("Add.")).tools_used) == 2
    assert server.last.body["model"] == "name:with-colon"
    assert KEY in server.last.http.headers["api-key" if preset == "azure" else "authorization"]


async def test_the_vendors_other_variables(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_2")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "a-gateways-token")
    names = ("openai-organization", "openai-project", "authorization", "x-api-key")
    for model, expected in [
        (server.model("responses"), ["org-1", "proj_2", f"Bearer {KEY}", None]),
        (server.model("chat", headers={"OpenAI-Project": "mine"}), ["org-1", "mine", f"Bearer {KEY}", None]),
        (server.model("chat", preset="groq"), [None, None, f"Bearer {KEY}", None]),
        (server.model("anthropic", api_key=None), [None, None, "Bearer a-gateways-token", None]),
        (server.model("anthropic"), [None, None, None, KEY]),
    ]:
        await Agent(model).run("Hi")
        assert [server.last.http.headers.get(name) for name in names] == expected


@pytest.mark.parametrize("name, in_input", [("gpt-6.1-sol", False), ("gpt-6.2-sol", True), ("gpt-7", True)])
async def test_instructions_go_where_the_cache_covers_them(server, name, in_input):
    server.script(SUMS)
    await Agent(server.model("responses", name), instructions="Be brief.", tools=[add]).run("Add.")
    assert ("instructions" not in server.last.body) == in_input
    assert (server.last.history[0] == {"role": "developer", "content": "Be brief."}) == in_input
    assert json.dumps(server.last.body).count("Be brief.") == 1


async def test_the_media_option_widens_what_a_preset_takes(server):
    assert "cannot take image/png" in str(await failure_of(server.model("chat", preset="deepseek"), PNG))
    await Agent(server.model("chat", preset="deepseek", media=["image/*"])).run(PNG)
    assert IMAGE["chat"] in values_in(server.last.history)


async def test_a_host_alone_will_do_for_ollama(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url.removeprefix("http://"))
    assert (await Agent("ollama:qwen3").run("Hi")).to_text() == "Done."
    monkeypatch.setenv("OLLAMA_HOST", "ftp://x")
    with pytest.raises(ConfigError, match="OLLAMA_HOST"):
        OpenAIChat("qwen3", preset="ollama")


async def test_what_some_presets_need(server):
    def screenshot() -> MediaOutputModel:
        return MediaOutputModel.from_bytes(PNG)

    async def sent_to(preset, name="m", **options):
        server.script(Say(calls=[("screenshot", {})]))
        await Agent(server.model("chat", name, preset=preset, **options), tools=[screenshot]).run("Look.")
        return server.last.body

    mistral = await sent_to("mistral")
    assert [message["role"] for message in mistral["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert len(id := mistral["messages"][2]["tool_call_id"]) == 9 and id.isalnum()
    assert (await sent_to("deepseek"))["messages"][1]["reasoning_content"] == ""
    assert (await sent_to("openai-chat", "qwen3", max_output_tokens=9))["max_tokens"] == 9
    server.is_strict = False
    assert (await sent_to("openrouter", "anthropic/claude-sonnet-4.5"))["cache_control"] == {"type": "ephemeral"}
