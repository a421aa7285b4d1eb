"""The line under the input box."""

from rich.text import Text

from perdure import AgentEvent
from perdure.cli.display import figures
from perdure.cli.display.paint import one_line
from perdure.cli.opened_session import OpenedSession
from perdure.journal.entries import usage_of
from perdure.types.pricing import cost_of


class Status:
    """Worked out when a stored event arrives, and not at each redraw."""

    def __init__(self, opened: OpenedSession) -> None:
        self._opened = opened
        self._session_id = opened.session.id
        self._cost: float | None = 0.0
        self._counted = 0  # the last event in that cost
        self.line = Text()

    def take(self, event: AgentEvent) -> None:
        if event.seq is not None and event.seq > self._counted:
            self._counted = event.seq
            if usage := usage_of(event.data):
                cost = cost_of(usage)
                self._cost = None if cost is None or self._cost is None else self._cost + cost

    async def catch_up(self) -> None:
        if self._session_id != self._opened.session.id:
            self._session_id, self._cost, self._counted = self._opened.session.id, 0.0, 0
        async for event in self._opened.session.events(self._counted):
            self.take(event)
        self.update()

    def update(self) -> None:
        opened = self._opened
        cost = "cost unknown" if self._cost is None else figures.dollars(self._cost)
        facts = [("approves all", "yellow")] if opened.request.yes else []  # first, since a narrow line loses its end
        facts += [("sandbox", "green")] if opened.launch.sandbox else []
        if opened.is_workflow:
            facts += [(f"workflow {opened.agent.name}", "dim"), (opened.session.status, "dim")]
        else:
            facts += [(opened.model_name, "dim"), self._context()]
        facts += [(cost, "dim")]
        self.line = one_line(("  ", ""), *[piece for fact in facts for piece in ((" · ", "dim"), fact)][1:])

    def _context(self) -> tuple[str, str]:
        size = self._opened.session.projection
        context, style = f"context {figures.tokens(size.tokens)}", "dim"
        if size.context_window:
            context += f"/{figures.tokens(size.context_window)} ({size.tokens / size.context_window:.0%})"
            style = "yellow" if size.tokens > 0.9 * (size.compact_at or size.context_window) else "dim"
        return context, style
