"""The program that holds mistral.rs. It reads commands and writes results, one JSON value a line.

A command is `[name, arguments]`, or `null` to stop the one under way. Each is answered by any number of
`["item", value]`, and then `["end", null]` or `["error", message]`.
"""

import json
import os
import queue
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Commands:
    def __init__(self) -> None:
        import mistralrs

        self._library: Any = mistralrs
        self._engine: Any = None

    def quantise(self, source: str, target: str, quantisation: str, settings: list[str]) -> Iterator[None]:
        """`target` appears whole or not at all."""
        from filelock import FileLock

        shelf = Path(target).parent
        with FileLock(shelf / "lock"):
            if not os.path.exists(target):  # or another process made it meanwhile
                for stale in filter(Path.is_dir, shelf.iterdir()):  # from older weights, or a process that was killed
                    shutil.rmtree(stale, ignore_errors=True)
                (partial := shelf / "partial").mkdir()
                try:
                    self._write_quantised(Path(source), partial, quantisation, settings)
                    partial.rename(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        yield None

    def _write_quantised(self, source: Path, folder: Path, quantisation: str, settings: list[str]) -> None:
        # Reading the weights as BF16, which is how they are stored, takes a third less memory than F32.
        which = self._library.Which.Plain(
            model_id=str(source), write_uqff=str(folder / "model.uqff"), dtype=self._library.ModelDType.BF16
        )
        self._library.Runner(which, in_situ_quant=quantisation, token_source="none")
        for name in settings:
            shutil.copyfile(source / name, folder / name)
        for path in folder.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())

    def load(self, folder: str, quantised: list[str]) -> Iterator[int]:
        self._engine = self._library.Runner(
            self._library.Which.Plain(model_id=folder, from_uqff=quantised or None),
            jinja_explicit=str(Path(__file__).with_name("verbatim.jinja")),
            prefix_cache_n=2,  # heeded only on a GPU
            token_source="none",
        )
        yield self._engine.max_sequence_length()

    def count(self, text: str) -> Iterator[int]:
        yield len(self._engine.tokenize_text(text, True, None))

    def generate(
        self, prompt: str, grammar: str | None, tools: list[dict[str, Any]], **options: Any
    ) -> Iterator[dict[str, Any]]:
        if grammar:
            options.update(grammar=grammar, grammar_type="lark")
        if tools:
            options.update(tool_schemas=[json.dumps(tool) for tool in tools], tool_choice=self._library.ToolChoice.Auto)
        request = self._library.ChatCompletionRequest(
            model="default", messages=[{"role": "user", "content": prompt}], stream=True, **options
        )
        for chunk in self._engine.send_chat_completion_request(request):  # dropping this stream stops it
            choice = chunk.choices[0]
            if choice.finish_reason == "error":
                break
            calls = [[call.function.name, call.function.arguments] for call in choice.delta.tool_calls or ()]
            yield {"text": choice.delta.content, "calls": calls}
            if usage := chunk.usage:
                cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
                yield {
                    "finish": [usage.prompt_tokens, usage.completion_tokens, cached, choice.finish_reason == "length"]
                }
                return
        raise RuntimeError("it stopped part-way through its reply")


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # mistral.rs logs to stdout
    waiting: queue.SimpleQueue[tuple[list[Any], threading.Event]] = queue.SimpleQueue()

    def listen() -> None:
        stop = threading.Event()
        try:
            for line in sys.stdin.buffer:
                if command := json.loads(line):
                    waiting.put((command, stop := threading.Event()))
                else:
                    stop.set()
        finally:
            os._exit(0)  # the parent has gone

    threading.Thread(target=listen, daemon=True).start()
    commands = None
    while True:
        (name, arguments), stop = waiting.get()
        try:
            commands = commands or Commands()
            for item in getattr(commands, name)(**arguments):
                if stop.is_set():
                    break
                print(json.dumps(["item", item]), file=results)
            print(json.dumps(["end", None]), file=results)
        except BaseException as error:  # a panic in Rust is not an Exception
            # Without the backtrace or source listing that may follow.
            print(json.dumps(["error", str(error).strip().partition("\n")[0][:400]]), file=results)


if __name__ == "__main__":
    serve()
