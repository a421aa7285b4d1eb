"""The tool with which a model reads the rest of a result that was cut. It is offered once there is one."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure.context import AgentContext
from perdure.engine.results import room_for
from perdure.journal.cuts import PAGING_TOOL
from perdure.journal.entries import ToolFinished, message_at
from perdure.tools.base import Tool
from perdure.types.errors import ToolError

if TYPE_CHECKING:
    from perdure.engine.execution import Execution

_NOTE_ROOM = 100


class ReadResult(Tool):
    name = PAGING_TOOL
    description = "Read part of an earlier tool result that was cut short."
    repeatable = True

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    @property
    def parameters(self) -> dict[str, Any]:
        offset = {"type": "integer", "description": "The character to start from."}
        return {"type": "object", "properties": {"id": {"type": "string"}, "offset": offset}, "required": ["id"]}

    async def run(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> str:
        text = await self._text(str(arguments.get("id")))
        offset = max(0, int(arguments.get("offset") or 0))
        rest = text[offset : offset + self._execution.agent.limits.max_result_chars]
        page = rest[: max(1, int(room_for(self._execution, rest) * 0.9) - _NOTE_ROOM)]
        end = offset + len(page)
        return (
            f"{page}\n[Up to character {end} of {len(text)}.]" if end < len(text) else f"{page}\n[End of the result.]"
        )

    async def _text(self, result_id: str) -> str:
        log = self._execution.log
        seq, _, index = result_id.partition(".")
        with suppress(ValueError, LookupError):
            (entry,) = await log.store.read(log.session_id, [int(seq)])
            if isinstance(entry, ToolFinished):
                return entry.text
            return message_at(entry, int(index or 0)).tool_results[0].content
        raise ToolError(f"There is no result {result_id!r}. Use the id that the note in the result gives.")
