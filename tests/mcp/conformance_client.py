"""perdure as a client of the official MCP conformance suite: `python conformance_client.py URL`.

An agent with a scripted model calls each of the server's tools, and its questions are answered as a person would.
"""

import asyncio
import json
import os
import sys

import httpx2
from mcp.client import oauth
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

from perdure import Agent, Runtime
from perdure.mcp import MCPServer
from perdure.testing import ScriptedModel, call

SCENARIO = os.environ.get("MCP_CONFORMANCE_SCENARIO", "")
GIVEN = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
SAMPLES = {"number": 2, "integer": 2, "string": "test", "boolean": True, "array": [], "object": {}}


async def browse(url):
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        await browser.get(url)


async def exchange_identity(grant):
    """Has the company's identity provider vouch for the user."""
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": GIVEN["idp_id_token"],
        "client_id": GIVEN["idp_client_id"],
        "audience": grant.issuer,
        "resource": grant.resource,
    }
    async with httpx2.AsyncClient() as http:
        return (await http.post(GIVEN["idp_token_endpoint"], data=form)).json()["access_token"]


async def workload_identity(grant):
    return GIVEN["valid_jwt"]


async def registered_client(url):
    """The client that the suite has registered. An application would know its issuer; here it has to be looked up."""
    issuer = (await oauth.BrowserAuth("perdure").for_server(url).discover()).authorization_server.issuer
    client = {"issuer": issuer, "client_id": GIVEN["client_id"], "client_secret": GIVEN.get("client_secret")}
    if key := GIVEN.get("private_key_pem"):
        own = GIVEN["client_id"]
        signer = SignedJWTParameters(
            issuer=own, subject=own, signing_key=key, signing_algorithm=GIVEN["signing_algorithm"]
        )
        client["assertion_provider"] = signer.create_assertion_provider()
    return client


async def sign_in(url):
    if not SCENARIO.startswith("auth/"):
        return None
    settings = {"allow_fixed_redirect_uri": True}  # the suite's servers take metadata documents without sending `iss`
    if "client_id" in GIVEN:
        client = await registered_client(url)
        if "client-credentials" in SCENARIO:
            return oauth.ClientCredentialsAuth(url, scopes=[], **client)
        method = "client_secret_basic" if client["client_secret"] else None
        settings["client"] = oauth.RegisteredClient(**client, token_endpoint_auth_method=method)
    if assertion := exchange_identity if "idp_id_token" in GIVEN else "valid_jwt" in GIVEN and workload_identity:
        settings |= {"grant": oauth.jwt_bearer(assertion), "scopes": []}
    return oauth.BrowserAuth(
        "perdure",
        open_url=browse,
        client_metadata_url="https://conformance-test.local/client-metadata.json",
        server_settings={url: oauth.ServerSettings(**settings)},
    )


def required_fields(schema):
    properties = schema.get("properties", {})
    return {name: SAMPLES.get(properties[name].get("type"), "test") for name in schema.get("required", ())}


def use_tools(request):
    schemas = {tool.name: tool.parameters for tool in request.tools}
    if "toolCalls" in GIVEN:
        return [call(one["name"], **one["arguments"]) for one in GIVEN["toolCalls"]]
    if "json_schema_echo" in schemas:  # it wants to see the other tool's schema as the model got it
        return call("json_schema_echo", schema=schemas["json_schema_2020_12_tool"])
    return [call(name, **required_fields(schema)) for name, schema in schemas.items()] or "It has no tools."


async def follow(session, run):
    async for event in run:
        if event.event_type == "wait_started":
            await session.answer(event.data.wait_id, required_fields(event.data.schema))
    return (await run.output()).status


async def main(url):
    async with MCPServer(url=url, auth=await sign_in(url)) as server, Runtime() as runtime:
        session = await runtime.session(Agent(ScriptedModel(use_tools, "Done."), tools=[server]))
        run = await session.send("Try the tools.")
        while await follow(session, run) == "paused":
            run = await session.resume()
        if SCENARIO == "http-standard-headers":
            for resource in await server.list_resources():
                await server.read_resource(resource.uri)
            for prompt in await server.list_prompts():
                await server.get_prompt(prompt.name)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[-1]))
