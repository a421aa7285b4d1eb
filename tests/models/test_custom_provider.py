import json

from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.models.common import python
from tests.support.needs import ROOT


async def test_the_example_runs_a_tool_loop_and_gets_retries_for_nothing(monkeypatch):
    requests = []

    async def chat(http):
        requests.append(last := (await http.json())["messages"][-1])
        if last["role"] == "user":
            said = [{"tool_calls": [{"function": {"name": "multiply", "arguments": {"a": 6, "b": 7}}}]}]
        else:
            said = [{"content": "It is "}, {"content": last["content"]}]
        chunks = [{"message": message, "done": False} for message in said]
        chunks += [{"message": {}, "done": True, "prompt_eval_count": 9, "eval_count": 3}] * (len(requests) != 2)
        return web.Response(text="".join(f"{json.dumps(chunk)}\n" for chunk in chunks))

    app = web.Application()
    app.router.add_post("/api/chat", chat)
    async with TestServer(app) as server:
        monkeypatch.setenv("OLLAMA_URL", f"http://127.0.0.1:{server.port}")
        assert await python(ROOT / "examples/custom_provider.py", "qwen3", "6 times 7?") == "It is 42\n"
    assert len(requests) == 3  # the second reply was cut off
