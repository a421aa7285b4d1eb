"""`shell`."""

import codecs
import time

from pydantic import Field

from perdure.journal.events import ToolOutput
from perdure.outputs import CodeOutputModel, TextOutputModel
from perdure.types.errors import ToolError
from perdure.types.event import AgentEvent
from perdure.types.text import clean
from perdure.workspace.base import BuiltInTool, Call, Inputs, current_call, entry_point
from perdure.workspace.standalone.text import legible

KEPT_BYTES = 1 << 20  # of the start of the output, and again of its end
MAX_OUTPUT_BYTES = 1 << 30
MAX_COMMAND_BYTES = 120_000  # Linux takes no longer argument
_EVENT_SECONDS = 0.05


class ShellInput(Inputs):
    command: str = Field(min_length=1)
    timeout: float = Field(120, gt=0, le=86_400, description="Seconds")


class _Output:
    """A command's output, in bounded memory. Its start is also sent as events, a few each second."""

    def __init__(self, call: Call) -> None:
        self.size = 0
        self._ctx = call.ctx
        self._head = bytearray()
        self._tail = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._sent = 0
        self._sent_at = 0.0

    def receive(self, data: bytes) -> None:
        self.size += len(data)
        room = KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-KEPT_BYTES]

    def emit(self, *, final: bool = False) -> None:
        if self._ctx is None or not (final or time.monotonic() - self._sent_at >= _EVENT_SECONDS):
            return
        text = self._decoder.decode(self._head[self._sent :], final)
        if self._sent < len(self._head) == KEPT_BYTES:
            text += "\n[Further output is not streamed.]\n"
        self._sent = len(self._head)
        if text:
            self._sent_at = time.monotonic()
            payload = ToolOutput(call_id=self._ctx.idempotency_key, text=clean(legible(text)))
            self._ctx.emit_event(AgentEvent("tool_output", payload))

    def followed_by(self, note: str) -> str:
        dropped = self.size - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
        text = clean(legible((self._head + gap + self._tail).decode(errors="surrogateescape")))
        return f"{text}[{note}]" if text.endswith("\n") or not text else f"{text}\n[{note}]"


class ShellTool(BuiltInTool[ShellInput, TextOutputModel]):
    """Run a bash command in the workspace, and get its output and exit status.

    Each call has a new shell and no input. Background processes end with the command.
    """

    name = "shell"

    @entry_point
    def execute(self, inputs: ShellInput) -> TextOutputModel:
        if "\0" in inputs.command:
            raise ToolError("A command cannot hold a NUL character.")
        if len(inputs.command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"The command is over {MAX_COMMAND_BYTES:,} bytes. Write it to a file, and run that.")
        call = current_call()
        output = _Output(call)
        deadline = time.monotonic() + inputs.timeout

        def tick() -> bool:
            output.emit()
            return call.should_stop() or time.monotonic() > deadline or output.size > MAX_OUTPUT_BYTES

        status = self.backend.run(inputs.command, output.receive, tick)
        output.emit(final=True)
        if status is not None:
            return TextOutputModel(content=output.followed_by(f"exit status {status}"))
        if call.should_stop():
            raise ToolError(output.followed_by("stopped"))
        if output.size > MAX_OUTPUT_BYTES:
            raise ToolError(output.followed_by(f"stopped after {MAX_OUTPUT_BYTES >> 30} GB of output"))
        raise TimeoutError(output.followed_by(f"timed out after {inputs.timeout:g} s; pass a longer timeout if needed"))

    @entry_point
    def preview(self, inputs: ShellInput) -> CodeOutputModel:
        """The command that a call would run."""
        return CodeOutputModel(content=inputs.command, language="bash")
