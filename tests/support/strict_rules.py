"""What each provider demands of a request beyond its types, as its documentation and its errors say."""

import base64
import hashlib
import json
import re

from tests.support.strict_types import require

UNSIGNED = "skip_thought_signature_validator"


def sign(*facts):
    return base64.b64encode(hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:18]).decode()


def without_cache_marks(value):
    if isinstance(value, dict):
        return {key: without_cache_marks(item) for key, item in value.items() if key != "cache_control"}
    return [without_cache_marks(item) for item in value] if isinstance(value, list) else value


def subschemas(schema):
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), schema.get("items")]
    for child in (*children, *schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from subschemas(child)


def check_name(name):
    require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"the tool name {name!r} breaks the pattern")


def check_tool(name, schema):
    check_name(name)
    require(schema.get("type") == "object", "a tool's schema must be an object")
    require(not schema.keys() & {"anyOf", "oneOf", "allOf"}, "a tool's schema may have no union at the top")


def check_closed(schema, *, all_required, forbidden):
    require(schema.get("type") == "object", "the output schema must be an object")
    for node in subschemas(schema):
        require(not node.keys() & forbidden, f"the output schema may not use {node.keys() & forbidden}")
        if node.get("type") == "object":
            require(node.get("additionalProperties") is False, "additionalProperties must be false")
            require(not all_required or set(node["required"]) == set(node["properties"]), "all must be required")


def check_openai_format(format):
    if format.get("strict"):
        check_closed(format["schema"], all_required=True, forbidden={"oneOf", "allOf", "default"})


class OpenCalls:
    def __init__(self, pattern):
        self.pattern, self.waiting, self.seen = pattern, [], set()

    def open(self, id, name, arguments):
        check_name(name)
        require(re.fullmatch(self.pattern, id), f"the call id {id!r} breaks the pattern")
        require(id not in self.seen, f"the call id {id!r} is repeated")
        require(isinstance(arguments, dict), "arguments must be an object")
        self.seen.add(id)
        self.waiting.append(id)

    def answer(self, id):
        require(id in self.waiting, f"the result for {id!r} answers no open call")
        self.waiting.remove(id)

    def require_none(self):
        require(not self.waiting, f"the calls {self.waiting} have no result")


def check_chat(body):
    for tool in body.get("tools", ()):
        check_tool(tool["function"]["name"], tool["function"]["parameters"])
    require(body.get("tools") != [], "tools may not be empty")
    check_openai_format(body.get("response_format", {}).get("json_schema", {}))
    calls = OpenCalls(r".{1,40}")
    for message in body["messages"]:
        if message["role"] == "tool":
            calls.answer(message["tool_call_id"])
            continue
        calls.require_none()
        require(message.get("content") or message.get("tool_calls"), "a message is empty")
        for call in message.get("tool_calls", ()):
            calls.open(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
    calls.require_none()


def check_responses(body):
    for tool in body.get("tools", ()):
        check_tool(tool["name"], tool["parameters"])
    check_openai_format(body.get("text", {}).get("format", {}))
    calls, items = OpenCalls(r".{1,64}"), body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind, id = item.get("type", "message"), item.get("id")
        if kind == "reasoning":
            require(item.get("encrypted_content") == sign(id), "the encrypted content could not be verified")
            led_to = f"{id.removeprefix('rs_')}_0"
            lone = f"Item '{id}' of type 'reasoning' was provided without its required following item."
            require(following.get("id", "").endswith(led_to), lone)
        elif id:
            require(id.startswith("fc_" if kind == "function_call" else "msg_"), f"Invalid id {id!r}")
            reasoning = f"rs_{id.split('_')[1]}"
            has_reasoning = "thought" not in id or any(other.get("id") == reasoning for other in items)
            require(has_reasoning, f"Item '{id}' was provided without its required 'reasoning' item")
        if kind == "function_call":
            calls.open(item["call_id"], item["name"], json.loads(item["arguments"]))
        elif kind == "function_call_output":
            calls.answer(item["call_id"])
        elif item.get("role") == "user":
            calls.require_none()
    calls.require_none()


def anthropic_signature(body, messages, thought):
    """As on the newer models, it covers all that came before the block."""
    return sign(without_cache_marks([body.get("system"), body.get("tools"), messages]), thought)


def check_anthropic(body):
    for tool in body.get("tools", ()):
        check_tool(tool["name"], tool["input_schema"])
    if format := body.get("output_config", {}).get("format"):
        check_closed(format["schema"], all_required=False, forbidden={"oneOf", "minimum", "maximum", "maxLength"})
    require(json.dumps(body).count('"cache_control"') <= 4, "at most 4 blocks may have cache_control")
    calls, messages, turn = OpenCalls(r"[a-zA-Z0-9_-]+"), body["messages"], None
    was_paused = any(block["type"] == "server_tool_use" for block in messages[-1]["content"])
    require(messages[0]["role"] == "user", "the user must speak first")
    require(messages[-1]["role"] == "user" or was_paused, "the user must speak last")
    for index, message in enumerate(messages):
        blocks = message["content"]
        require(blocks, "a message is empty")
        for block in blocks:
            if block["type"] == "tool_result":
                calls.answer(block["tool_use_id"])
                require(block.get("content") or not block.get("is_error"), "an error needs content")
            elif message["role"] == "user":
                calls.require_none()
            if block["type"] == "text":
                require(block["text"].strip(), "text content blocks must contain non-whitespace text")
            elif block["type"] == "tool_use":
                calls.open(block["id"], block["name"], block["input"])
            elif block["type"] in ("thinking", "redacted_thinking"):
                expected = anthropic_signature(body, messages[:index], block.get("thinking"))
                require(
                    block.get("signature", block.get("data")) == expected, "Invalid `signature` in `thinking` block"
                )
        if message["role"] == "user":
            calls.require_none()
        else:
            require("thinking" not in blocks[-1]["type"], "The final block cannot be `thinking`")
            turn = (turn or blocks) if calls.waiting else None
    if (thinking := body.get("thinking", {})).get("type") == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "the budget must be below max_tokens")
        forces = body.get("tool_choice", {}).get("type") in ("any", "tool")
        require(not forces, "Thinking may not be enabled when tool_choice forces tool use.")
        require(not turn or "thinking" in turn[0]["type"], "Expected `thinking`, at the start of the tool loop")


def check_gemini(body):
    schemas = [body.get("generationConfig", {}).get("responseJsonSchema", {})]
    for function in (function for tool in body.get("tools", ()) for function in tool["functionDeclarations"]):
        check_tool(function["name"], function["parametersJsonSchema"])
        schemas.append(function["parametersJsonSchema"])
    for node in (node for schema in schemas for node in subschemas(schema)):
        require(not node.keys() & {"$ref", "$defs", "oneOf", "const"}, f"Unknown name in {node}")
        require(not isinstance(node.get("type"), list), "Proto field is not repeating, cannot start list")
    asked, previous = [], "model"
    for content in body["contents"]:
        require(parts := content["parts"], "contents.parts must not be empty")
        answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
        pairs = [[(one.get("id"), one["name"]) for one in batch] for batch in (asked, answers)]
        require(pairs[0] == pairs[1], "the function responses must match the calls of the turn before")
        require("user" in (previous, content["role"]), "a model turn must follow a user turn")
        calls = [part for part in parts if "functionCall" in part]
        asked, previous = [part["functionCall"] for part in calls], content["role"]
        require(not calls or calls[0].get("thoughtSignature"), "Function call is missing a thought_signature")
        for part in parts:
            call = part.get("functionCall")
            signed = sign(call["name"], call["args"]) if call else sign("text")
            require(part.get("thoughtSignature", signed) in (signed, UNSIGNED), "Corrupted thought signature")
    require(previous == "user", "the user must speak last")


RULES = {"chat": check_chat, "responses": check_responses, "anthropic": check_anthropic, "gemini": check_gemini}
