"""`Local`."""

import json
import os
from collections import Counter
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial

from perdure.models.local.folder import configured_window
from perdure.models.local.job import Job, stream_job
from perdure.models.local.prompt import Prompt, build_prompt, refuse_media
from perdure.models.local.reply import ReplyParser
from perdure.models.local.runner import Finish, Runner, runner_for
from perdure.models.local.weights import QUANTISED_SHARE, Source
from perdure.models.thoughts import THINK, Delta
from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ConfigError, ModelError
from perdure.types.messages import Message, Part, ReasoningPart, StopReason, TextPart, ToolCallPart, Usage
from perdure.types.settings import require_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DEFAULT_WINDOW = 8192
_LEAST_REPLY_TOKENS = 64  # a prompt that leaves less room has overflowed
_MOST_CHARACTERS_A_TOKEN = 32  # a prompt far beyond the window is refused without being tokenised


class Local(Model):
    """A chat model that runs on this machine. `name` is a Hugging Face name or a folder of safetensors weights.

    Nothing is fetched or loaded until the first request, or `load()`.
    """

    provider = "local"
    native_output = True

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        context_window: int | None = None,
        max_output_tokens: int | None = 1024,
        temperature: float = 0.0,
        quantisation: str | None = "auto",
    ) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name).strip():
            raise ConfigError(f"A local model needs a Hugging Face name or a folder, not {name!r}")
        if quantisation not in (None, "auto", *QUANTISED_SHARE):
            choices = ", ".join(QUANTISED_SHARE)
            raise ConfigError(f"quantisation must be 'auto', None or one of {choices}, not {quantisation!r}")
        require_number("context_window", context_window)
        require_number("max_output_tokens", max_output_tokens)
        require_number("temperature", temperature, inclusive=True)
        self.name = os.fspath(name)
        self.max_output_tokens = max_output_tokens
        self._temperature = temperature
        self._source = Source.of(self.name, quantisation)
        self._chosen_window = context_window
        self._own_window = _DEFAULT_WINDOW if self._source.location == DEFAULT_MODEL else None

    def __repr__(self) -> str:
        return f"Local({self.name!r})"

    @property
    def context_window(self) -> int | None:
        """The model's own, once its settings are on disk, or a smaller one that was chosen."""
        if self._own_window is None:
            with suppress(ModelError, OSError):  # the first request reports it
                self._own_window = configured_window(self._source.known_folder())
        return min(filter(None, [self._chosen_window, self._own_window]), default=None)

    @context_window.setter
    def context_window(self, tokens: int | None) -> None:
        self._chosen_window = tokens

    async def load(self) -> None:
        """Download, quantise and load the model now, rather than at the first request."""

        def work(job: Job) -> Iterator[int]:
            with (runner := runner_for(self._source)).turn(job):
                yield runner.window

        async for window in stream_job(work):
            self._own_window = window

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        return stream_job(partial(self._respond, request))

    def _respond(self, request: ModelRequest, job: Job) -> Iterator[ModelEvent]:
        refuse_media(request, self.name)
        deltas: list[Delta] = []
        finishes: list[Finish] = []
        with (runner := runner_for(self._source)).turn(job):
            self._own_window = runner.window
            for must_answer in (False, True):
                prompt = build_prompt(request, runner.template, must_answer=must_answer)
                asked, finish = yield from self._generate(runner, job, request, prompt, deltas)
                finishes.append(finish)
                calls = [] if must_answer or finish.cut_short else new_calls(asked, request.messages)
                if request.tool_choice not in ("auto", "none") and not finish.cut_short:
                    calls = asked  # a call that was demanded stands, even if it is a repeat
                if calls or not asked or finish.cut_short:
                    break
                # It only repeated itself, and would for ever. It is asked again, with calls ruled out.

        reasoning = "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta))
        text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
        parts: list[Part] = [ReasoningPart(reasoning)] if reasoning.strip() else []
        parts += [TextPart(text), *calls] if text else calls
        usage = Usage(
            input_tokens=finishes[-1].input_tokens,  # the size of the prompt, even if it was read twice
            output_tokens=sum(finish.output_tokens for finish in finishes),
            cache_read_tokens=finishes[0].cached_tokens,
            cost=0.0,
        )
        stop = StopReason.TOOL_USE if calls else StopReason.LENGTH if finish.cut_short else StopReason.STOP
        yield ModelReply(Message("assistant", tuple(parts), origin=self.provider), stop, usage)

    def _generate(
        self, runner: Runner, job: Job, request: ModelRequest, prompt: Prompt, deltas: list[Delta]
    ) -> Generator[Delta, None, tuple[list[ToolCallPart], Finish]]:
        """One pass of the model. What it yields is also added to `deltas`."""
        room = self._room_after(prompt.text, runner, job)
        parser = ReplyParser(tools=bool(request.tools), thinking=prompt.text.rstrip().endswith(THINK))
        calls: list[ToolCallPart] = []
        for item in runner.generate(
            job,
            prompt.text,
            max_tokens=min(room, request.max_output_tokens or self.max_output_tokens or room),
            temperature=self._temperature,
            grammar=prompt.grammar,
            tools=prompt.native_tools,
        ):
            if isinstance(item, ToolCallPart):
                calls.append(item)
                continue
            if isinstance(item, Finish):
                finish = item
            for delta in parser.feed(item) if isinstance(item, str) else parser.finish():
                deltas.append(delta)
                yield delta
        return calls + parser.calls(), finish

    def _room_after(self, prompt: str, runner: Runner, job: Job) -> int:
        """How many tokens the reply may have."""
        window = self.context_window or runner.window
        tokens = runner.count(job, prompt) if len(prompt) < window * _MOST_CHARACTERS_A_TOKEN else None
        if tokens is None or window - tokens < _LEAST_REPLY_TOKENS:
            size = f"{tokens:,} tokens" if tokens else f"{len(prompt):,} characters"
            message = f"The prompt ({size}) leaves no room to reply in the {window:,}-token window of {self.name}."
            raise ModelError(message, "overflow", context_window=window)
        return window - tokens


def new_calls(asked: list[ToolCallPart], history: Sequence[Message]) -> list[ToolCallPart]:
    """Drop calls that go round in a circle: one that was just made, or made twice since the user last spoke."""
    steps: list[set[tuple[str, str]]] = []
    for message in reversed(history):
        if message.role == "user":
            break
        if message.tool_calls:
            steps.append({_identity(call) for call in message.tool_calls})
    counts = Counter(identity for step in steps for identity in step)
    spent = {identity for identity, count in counts.items() if count > 1 or identity in steps[0]}
    return list({key: call for call in asked if (key := _identity(call)) not in spent}.values())


def _identity(call: ToolCallPart) -> tuple[str, str]:
    try:
        return call.name, json.dumps(json.loads(call.arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return call.name, call.arguments
