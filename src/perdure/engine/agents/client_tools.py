"""Tools that a front end runs. A call to one is a wait, so it outlives the request, the process and the worker."""

from collections.abc import Collection
from typing import Any

from perdure.context import AgentContext
from perdure.engine.calls.admission import Admission, Admitted, admit
from perdure.engine.core.scope import RunScope
from perdure.journal.entries import ClientToolSpec, Continuation, ToolFinished, WaitEnded, WaitStarted
from perdure.journal.transcript import OpenCall, RunState
from perdure.tools.base import Arguments, Tool
from perdure.types.text import new_id


class ClientTool(Tool):
    repeatable = True  # it runs only once the client has answered, and then just hands that answer on

    def __init__(self, spec: ClientToolSpec) -> None:
        self.name, self.description, self._parameters = spec.name, spec.description, spec.parameters

    @property
    def parameters(self) -> dict[str, Any]:
        return self._parameters

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        """The client checks them. Its schema is not run here, where one pattern could stall everyone."""
        return Arguments(arguments, arguments)

    async def run(self, ctx: AgentContext[Any], arguments: WaitEnded) -> Any:
        if arguments.is_error:
            return ToolFinished("", self.name, str(arguments.value), "error")
        return arguments.value


def client_tools(run: RunState | None, taken: Collection[str]) -> list[Tool]:
    """Those of the run's client, less any whose name is one of the agent's own."""
    offered = run.client.tools if run and run.is_active and run.client else ()
    return [ClientTool(spec) for spec in offered if spec.name not in taken]


def first_tool_choice(run: RunState, tools: dict[str, Tool]) -> str:
    """A client may insist on a call in the first reply, but never name one of the agent's own tools for it."""
    if run.client is None or run.turns:
        return "auto"
    theirs = [name for name, tool in tools.items() if isinstance(tool, ClientTool)]
    return run.client.tool_choice if theirs and run.client.tool_choice in ("required", *theirs) else "auto"


async def ask_client(scope: RunScope, call: OpenCall, tool: ClientTool) -> Admission | WaitStarted:
    """Hooks and limits have their say first, as for any call."""
    if not isinstance(admission := await admit(scope, call, tool), Admitted):
        return admission
    scope.budget.check_before_call()
    return WaitStarted(
        new_id("wait"),
        "tool",
        tool.name,
        scope.program.name,
        via=call.part.id,
        continuation=Continuation(call.part.id),
        arguments=admission.arguments.json,
    )


def answered_by_client(call: OpenCall) -> Admitted | None:
    """It stays the client's call, even if a deploy has since given the agent a tool of that name."""
    for wait, ending in call.paused_for.values():
        if wait.kind == "tool":
            tool = ClientTool(ClientToolSpec(wait.name, "", {"type": "object"}))
            return Admitted(call, tool, Arguments(wait.arguments or {}, ending))
    return None
