"""A loaded model: text in, text out. Everything here blocks, and is called from a job's thread."""

import atexit
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure.models.local.folder import attention_bytes, configured_window
from perdure.models.local.job import Job
from perdure.models.local.weights import Source
from perdure.models.local.worker import Worker
from perdure.types.errors import ModelError, describe, missing_extra
from perdure.types.messages import ToolCallPart

if TYPE_CHECKING:
    from perdure.models.local.template import ChatTemplate

_BLOCK_TOKENS = 512  # attention state grows by this many at a time


class Finish(NamedTuple):
    """The last item of a generation."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cut_short: bool


class Runner:
    """Serves one job at a time, since a CPU gains little from batches."""

    template: "ChatTemplate"
    window: int
    _worker: Worker

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._loaded = False
        self._token_bytes = 0
        self._kept_bytes = 0  # on a CPU, mistral.rs keeps the attention state of every request, and never drops any

    @contextmanager
    def turn(self, job: Job) -> Iterator[None]:
        """Have the model, loaded, to oneself."""
        with job.holding(self._lock):
            if not (self._loaded and self._worker.alive and self._kept_bytes <= memory_allowance()):
                self.close()
                try:
                    self._load(job)
                except OSError as error:
                    raise ModelError(f"Cannot load {self._source.location}: {describe(error)}") from error
            yield

    def close(self) -> None:
        if self._loaded:
            self._loaded = False
            self._worker.close()

    def _load(self, job: Job) -> None:
        if not all(map(find_spec, ("mistralrs", "huggingface_hub", "jinja2", "filelock"))):
            raise missing_extra("local", "A local model")
        from perdure.models.local.template import ChatTemplate

        folder = self._source.prepare(job)
        self.template = ChatTemplate.of(str(self._source.location), folder)
        self._token_bytes, self._kept_bytes = attention_bytes(folder), 0
        failure = f"Cannot load {self._source.location}"
        if folder.parent == self._source.shelf:
            failure += f" (delete {folder} to have it made again)"
        self._worker, self._loaded = Worker(), True
        try:
            [longest] = self._worker.run(job, failure, "load", folder=str(folder), quantised=_quantised_files(folder))
            self.window = configured_window(folder) or longest
        except BaseException:
            self.close()
            raise

    def count(self, job: Job, text: str) -> int:
        [tokens] = self._run(job, "count", text=text)
        return int(tokens)

    def generate(
        self,
        job: Job,
        prompt: str,
        *,
        max_tokens: int,
        temperature: float,
        grammar: str | None = None,
        tools: Sequence[dict[str, Any]] = (),
    ) -> Iterator[str | ToolCallPart | Finish]:
        """Continue `prompt`. With `tools`, mistral.rs picks out calls in the syntax of the model families it knows."""
        options = {"max_tokens": max_tokens, "temperature": temperature, "grammar": grammar, "tools": tools}
        tokens = self.count(job, prompt)
        try:
            with closing(self._run(job, "generate", prompt=prompt, **options)) as chunks:
                for chunk in chunks:
                    tokens += 1
                    if chunk.get("text"):
                        yield chunk["text"]
                    for name, arguments in chunk.get("calls", ()):
                        yield ToolCallPart("", name, arguments)
                    if "finish" in chunk:
                        yield Finish(*chunk["finish"])
        finally:
            self._kept_bytes += (tokens // _BLOCK_TOKENS + 1) * _BLOCK_TOKENS * self._token_bytes

    def _run(self, job: Job, command: str, **arguments: Any) -> Generator[Any, None, None]:
        return self._worker.run(job, f"Cannot run {self._source.location}", command, **arguments)


def memory_allowance() -> int:
    """How many bytes earlier requests may hold, before the model is started afresh: a fifth of the machine's."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 5
    except (AttributeError, ValueError):
        return 2 << 30


def _quantised_files(folder: Path) -> list[str]:
    return [] if (folder / "model.safetensors").exists() else sorted(map(str, folder.glob("model-*.uqff")))


_runners: dict[tuple[int, Source], Runner] = {}  # by process, so that a fork starts its own worker


def runner_for(source: Source) -> Runner:
    return _runners.setdefault((os.getpid(), source), Runner(source))


@atexit.register
def _close_all() -> None:
    for (process, _), runner in list(_runners.items()):
        if process == os.getpid():
            runner.close()
