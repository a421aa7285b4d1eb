"""A long tool loop against a server that counts with a real tokenizer. benchmarks/projection.py uses it too."""

import argparse
import base64
import functools
import inspect
import json
import random
import re
from dataclasses import dataclass, field
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from perdure import Agent, Limits, Runtime
from tests.support.chat_server import ChatServer, call

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTIONS = "You read a long document, one page at a time, and note what matters in it. " * 12
TASK = "Read every page, then say done."
_CHINESE = (
    "仓库在星期二收到了新的货物，但是其中三箱已经损坏。客户希望尽快得到退款，并且询问下一批什么时候发出。"
    "经理检查了过去半年的记录，发现运输费用比去年高出许多。工程师建议先修理旧的设备，再考虑购买新的机器。"
    "因为连续下雨，山区的道路暂时封闭，司机只好绕远路。会议决定从明年春天开始，把办公室搬到河对岸的大楼。"
    "学生们在图书馆里查找资料，准备关于古代历史的报告。医生提醒大家注意休息，多喝水，少吃油腻的食物。"
)


def _json(rng):
    rows = (
        {"id": rng.randrange(10**6), "price": round(rng.random() * 500, 2), "tags": rng.sample(sorted(topics), 2)}
        for _ in range(3_000)
    )
    return json.dumps(list(rows))


CORPORA = {
    "English": lambda _: " ".join(" ".join(topics.values()).split()),
    "code": lambda _: inspect.getsource(argparse) + inspect.getsource(inspect),
    "JSON": _json,
    "Chinese": lambda rng: "".join(rng.choices(re.findall(".+?[，。]", _CHINESE), k=5_000)),
    "base64": lambda rng: base64.b64encode(rng.randbytes(100_000)).decode(),
}


@functools.cache
def counter(name=TOKENIZER):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    tokens = functools.lru_cache(5_000)(lambda text: len(tokenizer.encode(text).ids))

    def count(body):
        total = tokens(json.dumps(body.get("tools", ""))) + 3
        for message in body["messages"]:
            total += 4 + tokens(message.get("content") or "")
            total += sum(3 + tokens(json.dumps(one["function"])) for one in message.get("tool_calls") or ())
        return total

    return count


@dataclass
class Outcome:
    answer: str = ""
    overflows: int = 0
    summaries: int = 0
    strategies: list = field(default_factory=list)
    counts: list = field(default_factory=list)  # of each request: real, projected, and bytes / 4

    def share_within_a_tenth(self, column):
        later = self.counts[3:]
        return sum(abs(row[column] - row[0]) <= row[0] / 10 for row in later) / len(later)


async def long_run(corpus, turns, *, window=8_000, stated=8_000, tokenizer=TOKENIZER):
    rng, outcome, pages, quarters = random.Random(1), Outcome(), [0], []
    text = CORPORA[corpus](rng)

    async def read_page(number: int) -> str:
        """Read one page of the document."""
        start = rng.randrange(len(text) - 3_000)
        pages[0] = number
        return text[start : start + rng.randrange(100, 3_000)]

    def script(body):
        server.requests.clear()
        sent = json.dumps(body["messages"], ensure_ascii=False)
        assert not outcome.summaries or f"FACT-{outcome.summaries}." in sent, "the latest summary was lost"
        if "tools" not in body:
            outcome.summaries += 1
            return f"Pages up to {pages[0]} are read. Remember FACT-{outcome.summaries}."
        assert [message["content"] for message in body["messages"][:2]] == [INSTRUCTIONS, TASK]
        assert not pages[0] or json.loads(body["messages"][-2]["tool_calls"][0]["function"]["arguments"]) == {
            "number": pages[0]
        }
        quarters.append(len(json.dumps([body["messages"], body["tools"]], ensure_ascii=False).encode()) // 4)
        return call("read_page", number=pages[0] + 1) if pages[0] < turns else "done"

    with ChatServer(script, count=counter(tokenizer), window=window) as server:
        model = server.model(context_window=stated)
        agent = Agent(model, instructions=INSTRUCTIONS, tools=[read_page], limits=Limits(max_turns=None))
        async with Runtime() as runtime:
            session = await runtime.session(agent)
            outcome.answer = (await (await session.send(TASK)).output()).value
            async for event in session.events():
                if event.event_type == "model_replied":
                    real, projected = event.data.usage.input_tokens, event.data.projected_tokens
                    outcome.counts.append((real, projected, quarters[len(outcome.counts)]))
                elif event.event_type == "compacted":
                    outcome.strategies.append(event.data.strategy)
    outcome.overflows = server.overflows
    return outcome
