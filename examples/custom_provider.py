"""A provider of your own: Ollama's native API which, unlike its OpenAI one, lets a request set the context window.

python examples/custom_provider.py qwen3 "What is 1234 times 5678?"
"""

import json
import os
import sys
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import aiohttp

from perdure import Agent, AgentError, MediaPart, Message, TextPart, ToolCallPart
from perdure.models import Model, ModelError, ModelEvent, ModelReply, ModelRequest, StopReason, TextDelta, Usage


class NativeOllama(Model):
    provider = "ollama-native"

    def __init__(self, name: str, url: str, context_window: int = 16_384) -> None:
        self.name = name
        self.url = url
        self.context_window = context_window

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        """One attempt. perdure does the retries, the call ids, the validation of arguments and the journal."""
        text, calls = "", []
        async for chunk in self._chunks(request):
            if "error" in chunk:
                raise ModelError(f"Ollama failed: {chunk['error']}", "server")
            if piece := chunk["message"].get("content"):
                text += piece
                yield TextDelta(piece)
            for call in chunk["message"].get("tool_calls", ()):
                calls.append(ToolCallPart("", call["function"]["name"], json.dumps(call["function"]["arguments"])))
            if chunk["done"]:  # a stream that ends without a ModelReply is tried again
                ending = StopReason.TOOL_USE if calls else StopReason.STOP
                yield ModelReply(
                    Message("assistant", (TextPart(text), *calls)),
                    StopReason.LENGTH if chunk.get("done_reason") == "length" else ending,
                    Usage(chunk.get("prompt_eval_count", 0), chunk.get("eval_count", 0), cost=0),
                )

    async def _chunks(self, request: ModelRequest) -> AsyncGenerator[dict[str, Any], None]:
        functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in request.tools]
        body = {
            "model": self.name,
            "messages": list(_messages(request)),
            "tools": [{"type": "function", "function": function} for function in functions],
            "options": {"num_ctx": self.context_window, "num_predict": request.max_output_tokens or -1},
        }
        timeout = aiohttp.ClientTimeout(sock_read=300)
        try:
            async with aiohttp.request("POST", f"{self.url}/api/chat", json=body, timeout=timeout) as response:
                if not response.ok:  # the kind decides whether it is retried
                    raise ModelError(await response.text(), "server" if response.status >= 500 else "request")
                async for line in response.content:
                    yield json.loads(line)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ModelError(f"No whole reply from Ollama: {error}", "connection") from None


def _messages(request: ModelRequest) -> Iterator[dict[str, Any]]:
    if MediaPart in map(type, request.messages[-1].parts):
        raise ModelError("This provider takes only text.", "unsupported")
    if request.instructions:
        yield {"role": "system", "content": request.instructions}
    for message in request.messages:
        calls = [{"function": {"name": c.name, "arguments": json.loads(c.arguments)}} for c in message.tool_calls]
        results = "".join(result.content for result in message.tool_results)
        yield {"role": message.role, "content": message.text or results, "tool_calls": calls}


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    model = NativeOllama(sys.argv[1], os.environ.get("OLLAMA_URL", "http://127.0.0.1:11434"))
    try:
        print(Agent(model, tools=[multiply]).run_sync(sys.argv[2]).to_text())
    except AgentError as error:
        sys.exit(str(error))
