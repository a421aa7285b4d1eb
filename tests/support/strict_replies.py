"""One reply, as each protocol would send it: a list of events, and the same as a single JSON body."""

import json
from dataclasses import dataclass

from tests.support.strict_rules import anthropic_signature, sign


@dataclass
class Say:
    text: str = ""
    calls: tuple = ()  # of (name, arguments)
    thought: str = ""
    ending: str = "stop"  # or "length" or "filter"
    tokens: tuple = (100, 20)  # in, of which `cached` were cached, and out
    cached: int = 0


def halves(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def chat(say, body, serial):
    def chunk(delta, finish=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    # Ids as some servers make them: the same in every reply, and with characters that Anthropic refuses.
    calls = [
        {"id": f"functions.call:{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for n, (name, given) in enumerate(say.calls)
    ]
    finish = {"stop": "tool_calls" if calls else "stop", "length": "length", "filter": "content_filter"}[say.ending]
    usage = {"prompt_tokens": say.tokens[0], "completion_tokens": say.tokens[1]}
    usage["prompt_tokens_details"] = {"cached_tokens": say.cached}
    events = [chunk({"role": "assistant"})]
    events += [chunk({"reasoning_content": piece}) for piece in halves(say.thought)]
    events += [chunk({"content": piece}) for piece in halves(say.text)]
    for index, call in enumerate(calls):
        opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        pieces = [{"index": index, "function": {"arguments": piece}} for piece in halves(call["function"]["arguments"])]
        events += [chunk({"tool_calls": [fragment]}) for fragment in (opening, *pieces)]
    events += [chunk({}, finish), {"choices": [], "usage": usage}, "[DONE]"]
    message = {"role": "assistant", "content": say.text, "reasoning_content": say.thought, "tool_calls": calls}
    return events, {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}


def responses(say, body, serial):
    stem = f"thought{serial}" if say.thought else serial
    items = []
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        items.append(({"type": "message", "id": f"msg_{stem}_0", "role": "assistant", "content": content}, say.text))
    for name, given in say.calls:
        ids = {"id": f"fc_{stem}_{len(items)}", "call_id": f"call_{serial}_{len(items)}".ljust(50, "x")}
        call = {"type": "function_call", **ids, "name": name, "arguments": json.dumps(given)}
        items.append((call, call["arguments"]))
    if say.thought:
        item = {"type": "reasoning", "id": f"rs_{stem}", "summary": [{"type": "summary_text", "text": say.thought}]}
        if "reasoning.encrypted_content" in body.get("include", ()):
            item["encrypted_content"] = sign(item["id"])
        items.insert(0, (item, say.thought))

    events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
    streams = {"message": "output_text", "function_call": "function_call_arguments"}
    for index, (item, text) in enumerate(items):
        kind = f"response.{streams.get(item['type'], 'reasoning_summary_text')}.delta"
        start = {key: value for key, value in item.items() if key in ("type", "id", "call_id", "name")}
        events.append({"type": "response.output_item.added", "output_index": index, "item": start})
        events += [{"type": kind, "output_index": index, "item_id": item["id"], "delta": one} for one in halves(text)]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    usage = {"input_tokens": say.tokens[0], "output_tokens": say.tokens[1]}
    usage["input_tokens_details"] = {"cached_tokens": say.cached}
    whole = {"object": "response", "status": "completed", "output": [item for item, _ in items], "usage": usage}
    if reason := {"length": "max_output_tokens", "filter": "content_filter"}.get(say.ending):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return [*events, {"type": f"response.{whole['status']}", "response": whole}], whole


def anthropic(say, body, serial):
    blocks = []  # each whole, as it starts, and its deltas
    if say.thought and body.get("thinking", {}).get("type") != "disabled":
        signature = anthropic_signature(body, body["messages"], say.thought)
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in halves(say.thought)]
        deltas.append({"type": "signature_delta", "signature": signature})
        block = {"type": "thinking", "thinking": say.thought, "signature": signature}
        redacted = {"type": "redacted_thinking", "data": anthropic_signature(body, body["messages"], None)}
        blocks += [(block, {"type": "thinking", "thinking": ""}, deltas), (redacted, redacted, [])]
    if say.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in halves(say.text)]
        blocks.append(({"type": "text", "text": say.text}, {"type": "text", "text": ""}, deltas))
    for n, (name, given) in enumerate(say.calls):
        block = {"type": "tool_use", "id": f"toolu_{serial}_{n}", "name": name, "input": given}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in halves(json.dumps(given))]
        blocks.append((block, {**block, "input": {}}, deltas))

    reason = {"stop": "tool_use" if say.calls else "end_turn", "length": "max_tokens", "filter": "refusal"}[say.ending]
    usage = {"input_tokens": say.tokens[0] - say.cached, "cache_read_input_tokens": say.cached, "output_tokens": 0}
    events = [{"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}}]
    for index, (_, start, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    written = {"output_tokens": say.tokens[1]}
    events += [{"type": "message_delta", "delta": {"stop_reason": reason}, "usage": written}, {"type": "message_stop"}]
    content = [block for block, _, _ in blocks]
    return events, {"type": "message", "content": content, "stop_reason": reason, "usage": usage | written}


def gemini(say, body, serial):
    def chunk(parts, written, **ending):
        usage = {"promptTokenCount": say.tokens[0], "cachedContentTokenCount": say.cached}
        candidate = {"content": {"role": "model", "parts": parts}, **ending}
        return {"candidates": [candidate], "usageMetadata": usage | {"candidatesTokenCount": written}}

    parts = [{"text": piece, "thought": True} for piece in halves(say.thought)]
    parts += [{"text": piece} for piece in halves(say.text)]
    for n, (name, given) in enumerate(say.calls):
        signature = {} if n else {"thoughtSignature": sign(name, given)}
        parts.append({"functionCall": {"name": name, "args": given}, **signature})
    last = [{"text": ""} if say.calls else {"text": "", "thoughtSignature": sign("text")}]
    reason = {"stop": "STOP", "length": "MAX_TOKENS", "filter": "SAFETY"}[say.ending]
    events = [chunk([part], written) for written, part in enumerate(parts)]
    whole = chunk(parts + last, say.tokens[1], finishReason=reason)
    return [*events, chunk(last, say.tokens[1], finishReason=reason)], whole


REPLIES = {"chat": chat, "responses": responses, "anthropic": anthropic, "gemini": gemini}


def frame(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n".encode()
