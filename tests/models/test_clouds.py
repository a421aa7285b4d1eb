"""Bedrock, Vertex and Azure: addresses as their own libraries make them, and fresh credentials for each request."""

import asyncio
import itertools
import json
import sys

import pytest
from aiohttp import web

from perdure import Agent, ConfigError
from perdure.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from perdure.models.endpoint import Endpoint
from perdure.models.resolve import resolve_model
from tests.models.common import SUMS, add, error_of, failure_of, reply_of
from tests.support.strict import KEY, error

AWS = {
    "AWS_ACCESS_KEY_ID": "AKIDDUMMY",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_SESSION_TOKEN": "dummy/session+1",
}
HELLO = {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}], "stream": True}


class Addressed(BaseException):
    """Stops a request once its address is known, so that nothing is sent."""


def stop(request):
    raise Addressed(str(request.url))


def sdk_address(send):
    """Where `send`, given an HTTP client that sends nothing, would have gone."""
    import httpx2

    with pytest.raises(Addressed) as caught:
        send(httpx2.Client(transport=httpx2.MockTransport(stop)))
    return caught.value.args[0]


@pytest.fixture
def address_of(monkeypatch):
    async def post(endpoint, *_):
        stop(endpoint)

    async def address_of(model):
        with pytest.raises(Addressed) as caught:
            await reply_of(resolve_model(model))
        return caught.value.args[0]

    monkeypatch.setattr(Endpoint, "post", post)
    return address_of


@pytest.fixture
def aws(monkeypatch):
    for name, value in {**AWS, "AWS_REGION": "eu-west-1"}.items():
        monkeypatch.setenv(name, value)


async def test_bedrocks_addresses_are_the_sdks(aws, address_of, monkeypatch):
    from anthropic import AnthropicBedrockMantle
    from openai import OpenAI
    from openai.providers import bedrock

    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    assert await address_of("bedrock:anthropic.claude-sonnet-5-5") == sdk_address(
        lambda http: AnthropicBedrockMantle(http_client=http).messages.create(model="m", **HELLO)
    )
    for name, host in [("openai.gpt-6-luna", "mantle"), ("us.openai.gpt-6-luna", "runtime")]:
        assert await address_of(f"bedrock:{name}") == sdk_address(
            lambda http, host=host: OpenAI(provider=bedrock(endpoint=host), http_client=http).responses.create(
                model="m", input="Hi"
            )
        )
    # These two are as AWS's guide gives them.
    assert await address_of("bedrock:qwen.qwen3-32b") == "https://bedrock-mantle.eu-west-1.api.aws/v1/chat/completions"
    assert (
        await address_of(Anthropic("global.anthropic.claude-sonnet-5-5", preset="bedrock", region="us-east-2"))
        == "https://bedrock-runtime.us-east-2.amazonaws.com/anthropic/v1/messages"
    )


@pytest.mark.parametrize("region", ["global", "eu", "us-east5"])
async def test_vertexs_addresses_are_the_sdks(address_of, region):
    from anthropic import AnthropicVertex
    from google import genai
    from google.oauth2.credentials import Credentials

    place = {"preset": "vertex", "region": region, "project": "shop-1", "api_key": KEY}
    name = "claude-haiku-4-5@20251001"
    assert await address_of(Anthropic(name, **place)) == sdk_address(
        lambda http: AnthropicVertex(
            region=region, project_id="shop-1", access_token=KEY, http_client=http
        ).messages.create(model=name, **HELLO)
    )

    def ask_gemini(http):
        options = {"credentials": Credentials(KEY), "http_options": {"httpx_client": http}}
        client = genai.Client(vertexai=True, project="shop-1", location=region, **options)
        next(client.models.generate_content_stream(model="gemini-3.6-flash", contents="Hi"))

    assert await address_of(Gemini("gemini-3.6-flash", **place)) == sdk_address(ask_gemini)


def verify_signature(http, body):
    """As the server does: from the headers that are said to be signed, as they arrived."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    fields = dict(field.split("=") for field in http.headers["authorization"].partition(" ")[2].split(", "))
    assert fields["Credential"].endswith("/eu-west-1/bedrock-mantle/aws4_request")
    signed = {name: http.headers[name] for name in fields["SignedHeaders"].split(";")}
    assert signed["x-amz-security-token"] == AWS["AWS_SESSION_TOKEN"] and "host" in signed
    request = AWSRequest("POST", f"http://{http.host}{http.raw_path}", signed, body)
    request.context["timestamp"] = signed["x-amz-date"]
    signer = SigV4Auth(Credentials(*AWS.values()), "bedrock-mantle", "eu-west-1")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert fields["Signature"] == signer.signature(text, request)


@pytest.mark.parametrize(
    "name, protocol",
    [("anthropic.claude-sonnet-5-5", "anthropic"), ("openai.gpt-6-luna", "responses"), ("openai.gpt-oss-120b", "chat")],
)
async def test_each_request_to_bedrock_is_signed(server, aws, name, protocol):
    server.script(SUMS)
    await Agent(resolve_model(f"bedrock:{name}", base_url=server.url), tools=[add], thinking_level="low").run("Add é.")
    assert [(exchange.protocol, exchange.body["model"]) for exchange in server.exchanges] == [(protocol, name)] * 2
    for exchange in server.exchanges:
        verify_signature(exchange.http, await exchange.http.read())


async def test_a_refused_signature_is_quoted_without_its_token(server, aws):
    server.script(error(403, f"The canonical string should have been x-amz-security-token:{AWS['AWS_SESSION_TOKEN']}"))
    failure = await error_of(resolve_model("bedrock:anthropic.claude-sonnet-5-5", base_url=server.url))
    assert failure.kind == "auth" and "AWS credentials" in str(failure) and "dummy/session" not in str(failure)


async def test_a_bedrock_key_needs_no_botocore_and_other_credentials_name_the_extra(server, aws, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(ConfigError, match=r"perdure\[bedrock\]"):
        await reply_of(Anthropic("anthropic.claude-sonnet-5-5", preset="bedrock", base_url=server.url))
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    await reply_of(Anthropic("anthropic.claude-sonnet-5-5", preset="bedrock", base_url=server.url))
    assert server.last.http.headers["authorization"] == f"Bearer {KEY}"


async def test_what_is_missing_is_named(server, monkeypatch):
    def on(model):
        return resolve_model(model, base_url=server.url)

    assert "Set AWS_REGION" in str(await failure_of(on("bedrock:anthropic.claude-sonnet-5-5")))
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert "no AWS credentials" in str(await failure_of(on("bedrock:anthropic.claude-sonnet-5-5")))
    assert "gcloud auth" in str(await failure_of(on("vertex:gemini-3.6-flash")))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop/../1")
    assert "letters, digits" in str(await failure_of(on("vertex:gemini-3.6-flash")))
    with pytest.raises(ConfigError, match="preset="):
        Anthropic("m", region="eu")
    assert not server.exchanges


@pytest.fixture
async def google_tokens(tmp_path, monkeypatch):
    """A service account whose tokens come from loopback. The first is about to expire."""
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import rsa

    issued = []

    async def issue(request):
        issued.append(f"dummy-token-{len(issued)}")
        return web.json_response({"access_token": issued[-1], "expires_in": 3600 if len(issued) > 1 else 1})

    await (runner := web.ServerRunner(web.Server(issue))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    key = rsa.generate_private_key(65537, 2048).private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    account = {"type": "service_account", "project_id": "shop-1", "client_email": "agent@shop-1.example"}
    account |= {"private_key": key.decode(), "token_uri": f"http://127.0.0.1:{runner.addresses[0][1]}/token"}
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    yield issued
    await runner.cleanup()


@pytest.mark.parametrize("name, protocol", [("claude-sonnet-5-5", "anthropic"), ("gemini-3.6-flash", "gemini")])
async def test_vertex_renews_its_token_once_for_all_requests(server, google_tokens, name, protocol):
    agent = Agent(resolve_model(f"vertex:{name}", base_url=server.url), tools=[add])
    server.script(SUMS)
    await agent.run("Add.")
    await asyncio.gather(*(agent.run("Hi") for _ in range(5)))
    sent = [exchange.http.headers["authorization"].removeprefix("Bearer ") for exchange in server.exchanges]
    assert sent == [google_tokens[0], *[google_tokens[1]] * 6]
    assert server.last.protocol == protocol
    assert dict(server.last.http.match_info) == {"project": "shop-1", "region": "global", "name": name}


async def test_azure_has_a_responses_route(server, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    server.script(SUMS)
    output = await Agent("azure-responses:gpt-6-luna", tools=[add]).run("Add.")
    assert (server.last.http.path, server.last.http.headers["api-key"]) == ("/openai/v1/responses", KEY)
    assert output.cost > 0


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_entra_token_is_fetched_for_each_request_and_never_shown(server, kind, is_async):
    numbers = itertools.count()

    def token():
        return f"entra-token-{next(numbers)}"

    async def awaited_token():
        return token()

    server.script(SUMS, error(401, "entra-token-1 has expired"))
    model = kind("m", preset="azure", base_url=server.url, api_key=awaited_token if is_async else token)
    assert "*** has expired" in str(await failure_of(model, tools=[add]))
    assert [one.http.headers["authorization"] for one in server.exchanges] == [
        f"Bearer entra-token-{n}" for n in (0, 1)
    ]
    assert "api-key" not in server.last.http.headers


@pytest.mark.parametrize(
    "function, kind",
    [
        (lambda: 1 / 0, "auth"),
        (lambda: None, "auth"),
        (lambda: "a\r\nb: c", "auth"),
        (lambda: asyncio.sleep(60), "timeout"),
    ],
)
async def test_a_key_function_that_goes_wrong(server, function, kind):
    model = server.model("anthropic", api_key=function, first_event_timeout=0.3, max_concurrency=1)
    assert [(await error_of(model)).kind for _ in range(2)] == [kind] * 2 and not server.exchanges
