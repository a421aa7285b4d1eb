"""A loaded model: text in, text out. Everything here blocks, and is called from a job's thread."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure.models.local.folder import configured_window
from perdure.models.local.job import Job, Stopped
from perdure.models.local.weights import Source, first_line
from perdure.types.errors import AgentError, ModelError, missing_extra
from perdure.types.messages import ToolCallPart

if TYPE_CHECKING:
    from perdure.models.local.template import ChatTemplate

_STEP_TOKENS = 128  # of a prompt, between chances to stop
_CACHED_PROMPTS = 2  # each keeps its attention state: 200 kB a token for the default model


class Finish(NamedTuple):
    """The last item of a generation."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cut_short: bool


class Runner:
    """Serves one job at a time: a CPU gains little from batches, and loses each conversation's cached prompt."""

    template: "ChatTemplate"
    window: int

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._engine: Any = None
        self._last_prompt = ""

    @contextmanager
    def turn(self, job: Job) -> Iterator[None]:
        """Have the model, loaded, to oneself."""
        with job.holding(self._lock):
            if self._engine is None:
                with self._explained("Cannot load"):
                    self._load(job)
            yield

    def _load(self, job: Job) -> None:
        if not all(map(find_spec, ("mistralrs", "huggingface_hub", "jinja2", "filelock"))):
            raise missing_extra("local", "A local model")
        if _loaded_in and os.getpid() not in _loaded_in:
            raise ModelError("A local model cannot run in a fork of a process that has used one. Fork first, or spawn.")
        from perdure.models.local.template import ChatTemplate

        folder = self._source.prepare(job)
        self.template = ChatTemplate.of(str(self._source.location), folder)
        quantised = [] if (folder / "model.safetensors").exists() else sorted(folder.glob("model-*.uqff"))
        _read_ahead(quantised or list(folder.glob("model*.safetensors")), job)
        self._library = library = _import_quietly()
        _loaded_in.add(os.getpid())
        try:
            engine = library.Runner(
                library.Which.Plain(model_id=str(folder), from_uqff=[str(path) for path in quantised] or None),
                jinja_explicit=str(Path(__file__).with_name("verbatim.jinja")),
                prefix_cache_n=_CACHED_PROMPTS,
                token_source="none",
            )
        except Exception as error:
            if folder.parent != self._source.shelf:
                raise
            raise ModelError(f"Cannot load {folder} ({first_line(error)}). Delete it to have it made again.") from error
        self.window = configured_window(folder) or engine.max_sequence_length()
        self._engine = engine

    def count(self, text: str) -> int:
        with self._explained("Cannot run"):
            return len(self._engine.tokenize_text(text, True, None))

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
        options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
        if grammar:
            options.update(grammar=grammar, grammar_type="lark")
        if tools:
            options.update(tool_schemas=[json.dumps(tool) for tool in tools], tool_choice=self._library.ToolChoice.Auto)

        with self._explained("Cannot run"):
            # mistral.rs cannot be stopped while it reads a prompt, which may take minutes. So it is given ever longer
            # beginnings, each of which it finds in its cache but for the last step.
            known = len(os.path.commonprefix([prompt, self._last_prompt]))
            step = max(1, len(prompt) * _STEP_TOKENS // self.count(prompt))
            cached = None
            for end in range(known + step, len(prompt) - step // 4, step):
                *_, last = self._chunks(job, prompt[:end], max_tokens=1, temperature=0)
                cached = _cached_tokens(last.usage) if cached is None else cached

            for chunk in self._chunks(job, prompt, **options):
                choice = chunk.choices[0]
                if choice.delta.content:
                    yield choice.delta.content
                for call in choice.delta.tool_calls or ():
                    yield ToolCallPart("", call.function.name, call.function.arguments)
                if choice.finish_reason == "error":
                    break
                if usage := chunk.usage:
                    cached = _cached_tokens(usage) if cached is None else cached
                    yield Finish(usage.prompt_tokens, usage.completion_tokens, cached, choice.finish_reason == "length")
                    return
            raise ModelError(f"{self._source.location} stopped part-way through its reply.", "protocol")

    def _chunks(self, job: Job, prompt: str, **options: Any) -> Iterator[Any]:
        job.check()
        request = self._library.ChatCompletionRequest(
            model="default", messages=[{"role": "user", "content": prompt}], stream=True, **options
        )
        stream = self._engine.send_chat_completion_request(request)
        try:
            for chunk in stream:
                self._last_prompt = prompt
                job.check()
                yield chunk
        finally:
            del stream  # this is what stops mistral.rs, so no traceback may keep it alive

    @contextmanager
    def _explained(self, failure: str) -> Iterator[None]:
        try:
            yield
        except (AgentError, Stopped, GeneratorExit):
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            raise ModelError(f"{failure} {self._source.location}: {first_line(error)}") from error


def _cached_tokens(usage: Any) -> int:
    return int(usage.prompt_tokens_details.cached_tokens) if usage.prompt_tokens_details else 0


def _read_ahead(files: list[Path], job: Job) -> None:
    """mistral.rs keeps the interpreter lock while it loads, so spare it the wait for the disk."""
    buffer = bytearray(8 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                job.check()


def _import_quietly() -> Any:
    """mistral.rs logs to stdout, at the level that RUST_LOG has when it is imported."""
    before = os.environ.get("RUST_LOG")
    os.environ["RUST_LOG"] = "off"
    try:
        import mistralrs
    finally:
        if before is None:
            del os.environ["RUST_LOG"]
        else:
            os.environ["RUST_LOG"] = before
    return mistralrs


_runners: dict[tuple[int, Source], Runner] = {}
_loaded_in: set[int] = set()  # mistral.rs starts threads once, and a fork has none of them


def runner_for(source: Source) -> Runner:
    return _runners.setdefault((os.getpid(), source), Runner(source))
