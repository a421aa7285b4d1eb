"""Holds many streaming sessions on `perdure serve`, and checks every event. Linux only.

    python benchmarks/server_load.py [--sessions 500] [--words 200] [--rate 10] [--store URL]

This process plays both the model and the clients, so one clock times each word from the model's socket to the
client's. Each run makes a tool call and then streams a reply, and no reply starts until all can. Every tenth client
hangs up in the middle and comes back with Last-Event-ID.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web

AGENT = '''
from perdure import Agent
from perdure.models import OpenAIChat

async def look_up(order: str) -> str:
    """Find an order."""
    return "shipped"

agent = Agent(OpenAIChat("load", base_url="{url}", api_key="dummy"), tools=[look_up])
'''
ARRIVALS_A_SECOND = 50
DEADLINE = 300


class Load:
    def __init__(self, options):
        self.options = options
        self.all_ready = asyncio.Barrier(options.sessions)
        self.word_delays, self.send_delays = [], []
        self.stored = self.reconnections = self.streaming = self.most_streaming = 0

    async def play_model(self, request):
        messages = (await request.json())["messages"]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def write(finish=None, **delta):
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        if messages[-1]["role"] == "user":
            function = {"name": "look_up", "arguments": '{"order": "A17"}'}
            await write("tool_calls", tool_calls=[{"index": 0, "id": "c", "type": "function", "function": function}])
        else:
            place = await self.all_ready.wait()
            start = time.monotonic() + 2 * place / self.options.sessions  # spread over two seconds
            for number in range(self.options.words):
                await asyncio.sleep(start + number / self.options.rate - time.monotonic())
                self.streaming += number == 0
                await write(content=f"{number}@{time.monotonic():.4f} ")
            self.most_streaming = max(self.most_streaming, self.streaming)
            self.streaming -= 1
            await write("stop")
        await response.write(b"data: [DONE]\n\n")
        return response

    async def play_client(self, http, number):
        await asyncio.sleep(number / ARRIVALS_A_SECOND)
        session = "/v1/sessions/" + (await (await http.post("/v1/sessions")).json())["id"]
        started = time.monotonic()
        await (await http.post(f"{session}/runs", json={"input": "Where is A17?"})).read()
        self.send_delays.append(time.monotonic() - started)

        stored, text, leaves_at = [], "", self.options.words // 2 if number % 10 == 0 else None
        while not stored or stored[-1]["event_type"] != "run_ended":
            text = ""  # a new stream starts with the reply so far
            async with http.get(f"{session}/events", headers={"last-event-id": str(len(stored))}) as response:
                async for event in events_in(response):
                    if event["seq"]:
                        stored.append(event)
                    elif event["event_type"] == "text_delta":
                        text += (words := event["data"]["text"])
                        if words.count(" ") == 1 or text != words:  # and not the words missed while away
                            self.word_delays += [time.monotonic() - float(at) for at in re.findall(r"@(\S+)", words)]
                    if event["event_type"] == "run_ended":
                        break
                    if leaves_at and text.count(" ") >= leaves_at:
                        leaves_at, self.reconnections = None, self.reconnections + 1
                        break
        return session, stored, text

    async def check(self, http, session, stored, text):
        async with http.get(f"{session}/events?follow=false") as response:
            assert stored == [event async for event in events_in(response)], f"{session} lost a stored event"
        assert stored[-1]["data"]["status"] == "finished", stored[-1]
        assert re.findall(r"(\d+)@", text) == [*map(str, range(self.options.words))], f"{session} lost a word"
        self.stored += len(stored)


async def events_in(response):
    async for line in response.content:
        if line.startswith(b"data: "):
            yield json.loads(line[6:])


def megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def spread(delays):
    cuts = statistics.quantiles(delays, n=100, method="inclusive")
    return (
        f"median {cuts[49] * 1000:.1f} ms, 99th percentile {cuts[98] * 1000:.1f} ms, most {max(delays) * 1000:.0f} ms"
    )


async def measure(load, url, pid):
    connector, headers = aiohttp.TCPConnector(limit=0), {"authorization": "Bearer load"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers, raise_for_status=True) as http:
        await http.get("/health")
        idle, cpu, started = megabytes(pid, "VmRSS"), cpu_seconds(pid), time.monotonic()
        seen = await asyncio.gather(*(load.play_client(http, number) for number in range(load.options.sessions)))
        peak, cpu, took = megabytes(pid, "VmHWM"), cpu_seconds(pid) - cpu, time.monotonic() - started
        for one in seen:
            await load.check(http, *one)
    words = load.options.sessions * load.options.words
    print(f"{load.most_streaming} replies streaming at once; {load.reconnections} clients reconnected")
    print(f"{load.stored} stored events and {words} words, none lost or repeated")
    print(f"a prompt is stored and acknowledged: {spread(load.send_delays)}")
    print(f"a word, from the model to the client: {spread(load.word_delays)}")
    print(f"server memory: {idle:.0f} MB idle, {peak:.0f} MB at most; CPU: {cpu:.1f} s in {took:.1f} s")
    print(f"load average of this machine: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


async def main(options, folder):
    load, model = Load(options), web.Application()
    model.router.add_post("/v1/chat/completions", load.play_model)
    await (runner := web.AppRunner(model, access_log=None, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    Path(folder, "load_agent.py").write_text(AGENT.format(url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1"))
    command = ["-m", "perdure", "serve", "--agent", "load_agent:agent", "--store", options.store, "--port", "0"]
    server = await asyncio.create_subprocess_exec(
        sys.executable, *command, cwd=folder, env=os.environ | {"PERDURE_TOKEN": "load"}, stderr=asyncio.subprocess.PIPE
    )
    try:
        async with asyncio.timeout(DEADLINE):
            line = (await server.stderr.readline()).decode()
            assert line.startswith("Serving"), line
            await measure(load, line.split()[-1], server.pid)
    finally:
        if server.returncode is None:
            server.terminate()
        sys.stderr.write((await server.communicate())[1].decode())
        await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sessions", type=int, default=500)
    parser.add_argument("--words", type=int, default=200, help="in each reply")
    parser.add_argument("--rate", type=float, default=10, help="words a second in each reply")
    parser.add_argument("--store", default="sqlite:///load.db")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16_384), most_files))
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(parser.parse_args(), folder))
