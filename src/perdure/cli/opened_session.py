"""`OpenedSession`: a session, opened with the agent that the options and its own metadata name."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from perdure import Agent, AgentError, ConfigError, NotFoundError, PendingCall, Runtime, Session, SessionError, Workflow
from perdure.cli import builtin, remembered, whose_run
from perdure.cli.hints import Hints
from perdure.cli.launch import Launch
from perdure.cli.loading import existing_store_url, store_url
from perdure.ports.model import model_id

_TITLE_CHARACTERS = 80
# On the way out, a step of another process's prompt may be under way here. Cutting it short would lose its outcome.
_GRACE_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `run`, `chat` and `resume` have in common."""

    launch: Launch
    store: str | None
    session_id: str | None
    yes: bool
    latest: bool = False
    must_exist: bool = False


@dataclass
class OpenedSession:
    runtime: Runtime
    request: Request
    allowed: set[str] = field(default_factory=set)  # tools that need no more asking in this process
    launch: Launch = field(init=False)
    agent: Agent[Any, Any] | Workflow[Any, Any] = field(init=False)
    session: Session[Any, Any] = field(init=False)

    @property
    def model_name(self) -> str:
        return model_id(self.agent.model) if isinstance(self.agent, Agent) else "that of each of its agents"

    @property
    def is_workflow(self) -> bool:
        return isinstance(self.agent, Workflow)

    @property
    def folder(self) -> str:
        return self.launch.workspace or "."

    @property
    def hints(self) -> Hints:
        is_remembered = remembered.trusted(self.session.id, self.session.metadata) is not None
        options = "" if is_remembered else str(remembered.without_secrets(self.launch))
        if self.launch != remembered.without_secrets(self.launch) and is_remembered:
            options = "--base-url URL"
        return Hints(self.session.id, self.request.store, options)

    async def switch_to(self, session_id: str | None, launch: Launch) -> None:
        """Open a session, or create it. If that fails, nothing changes."""
        launch = launch.settled()
        agent = launch.build()
        session = await self.runtime.session(agent, session_id, approve=self._approve)
        # An edit in the journal can name a model. It stands only where no option has chosen one.
        if launch.model and isinstance(agent, Agent) and session.config and session.config.model != agent.config.model:
            async with session.edit() as draft:
                draft.model = agent.config.model
        self.launch, self.agent, self.session = launch, agent, session

    async def remember(self, prompt: str = "") -> None:
        """Note how the session is run, unless it belongs to an application, whose metadata are its own."""
        before = self.session.metadata
        if remembered.KEY not in before and (before or self.session.status != "new"):
            return
        title = before.get("title") or " ".join(prompt[:1000].split())[:_TITLE_CHARACTERS]
        launch = remembered.entry_for(self.session.id, self.launch)
        if (after := before | {"title": title, "workspace": self.launch.workspace, remembered.KEY: launch}) != before:
            await self.session.set_metadata(after)

    async def load_model(self) -> None:
        """A local model draws its own progress bars, so it is loaded while nothing else is drawn."""
        if isinstance(self.agent, Agent) and (load := getattr(self.agent.model, "load", None)):
            await load()

    async def drop_if_unused(self) -> None:
        if self.session.status == "new" and not self.session.metadata and self.session.id != self.request.session_id:
            with suppress(AgentError):
                await self.runtime.delete(self.session.id)

    async def _approve(self, call: PendingCall) -> bool | None:
        """The runtime never puts a repeat of a call with an unknown outcome to this."""
        return True if self.request.yes or call.name in self.allowed else None


@asynccontextmanager
async def open_session(request: Request) -> AsyncIterator[OpenedSession]:
    if request.latest and request.session_id is not None:
        raise ConfigError("Give --continue or --session, not both.")
    url = (existing_store_url if request.must_exist or request.latest else store_url)(request.store)
    session_id, launch = await _session_and_launch(url, request)
    async with Runtime(url, deps=launch.settled().deps_factory(), grace=_GRACE_SECONDS) as runtime:
        opened = OpenedSession(runtime, request)
        await opened.switch_to(session_id, launch)
        try:
            yield opened
        finally:
            await opened.drop_if_unused()


async def _session_and_launch(url: str, request: Request) -> tuple[str | None, Launch]:
    """These are read first, since a runtime is made with its `deps`, which the session may remember."""
    if request.session_id is None and not request.latest:
        return None, request.launch
    async with Runtime(url) as runtime:
        session_id = await _latest(runtime, request.launch) if request.session_id is None else request.session_id
        try:
            session = await runtime.open(session_id)
        except NotFoundError:
            if request.must_exist:
                raise
            return session_id, request.launch
        if (whole := await whose_run.outermost(runtime, session)) is not session:
            raise SessionError(
                f"Session {session_id!r} is a part of {whole.id!r}, and runs only with it. Name that one."
            )
        return session_id, await _launch_for(session, request)


async def _latest(runtime: Runtime, launch: Launch) -> str:
    workspace = launch.settled().workspace
    if not (found := await runtime.sessions(metadata={"workspace": workspace})):
        raise NotFoundError(f"There is no session of {workspace} to continue. Leave out --continue to start one.")
    return max(found, key=lambda info: info.updated_ms).id


async def _launch_for(session: Session[Any, Any], request: Request) -> Launch:
    given = request.launch
    if earlier := remembered.trusted(session.id, session.metadata):
        return given.over(earlier)
    name = await whose_run.needed_by(session) or session.info.agent
    is_builtin, has_work = name == builtin.NAME, session.status in ("running", "paused", "waiting", "failed")
    is_told = bool(given.model or given.workspace)
    if given.agent or (is_builtin and not has_work) or (is_told and (is_builtin or not has_work)):
        return given
    claim = remembered.without_secrets(remembered.claimed(session.metadata))
    remedy = f"If you trust what it says of itself, add: {claim}" if str(claim) else "Add --agent MODULE:NAME."
    raise ConfigError(
        f"Session {session.id!r} of the agent {name!r} was made elsewhere, so say how to run it. {remedy}"
    )
