"""`Launch`: the options that say which agent works, on what, and where."""

from __future__ import annotations

import os
import shlex
from contextlib import chdir
from dataclasses import dataclass, replace
from typing import Any

from perdure import Agent, ConfigError, Workflow
from perdure.cli.loading import load_deps, load_runnable
from perdure.models.resolve import resolve_model

_DEFAULT_MODEL = "local"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """None is an option that was not given."""

    agent: str | None = None
    deps: str | None = None
    model: str | None = None
    base_url: str | None = None
    workspace: str | None = None
    mcp: str | None = None
    sandbox: bool = False
    folder: str | None = None  # where the modules of the agent and the deps are looked for

    def over(self, earlier: Launch) -> Launch:
        """These options, and the earlier ones for what they leave open."""
        if self.agent not in (None, earlier.agent):
            earlier = Launch(workspace=earlier.workspace)
        if self.model and _provider(self.model) != _provider(earlier.model or ""):
            earlier = replace(earlier, base_url=None)  # one provider's key must not go to another's address
        given = {name: value for name, value in vars(self).items() if value}
        return replace(replace(earlier, **given), folder=None if self.agent else earlier.folder)

    def settled(self) -> Launch:
        """With the defaults filled in, and paths that mean the same from any folder."""
        for name, value in vars(self).items():
            if value == "":
                raise ConfigError(f"{_flag(name)} is empty. Give it a value, or leave it out.")
        if not os.path.isdir(workspace := _absolute(self.workspace or ".")):
            raise ConfigError(f"The workspace {workspace} is not a folder. Create it, or give another --workspace.")
        model = self.model or (None if self.agent else os.environ.get("PERDURE_MODEL") or _DEFAULT_MODEL)
        if model and _provider(model) == "local" and os.path.isdir(weights := model.partition(":")[2]):
            model = f"local:{_absolute(weights)}"
        folder = (self.folder or os.getcwd()) if self.agent or self.deps else None
        return replace(self, model=model, workspace=workspace, mcp=self.mcp and _absolute(self.mcp), folder=folder)

    def deps_factory(self) -> Any:
        """That of settled options, or None."""
        if self.deps is None:
            return None
        with chdir(self.folder or "."):
            return load_deps(self.deps)

    def build(self) -> Agent[Any, Any] | Workflow[Any, Any]:
        """The agent or workflow of settled options."""
        assert self.workspace is not None
        if self.agent is None:
            from perdure.cli.builtin import builtin_agent

            model = resolve_model(self.model or _DEFAULT_MODEL, base_url=self.base_url)
            agent = builtin_agent(model, self.workspace, sandbox=self.sandbox)
        elif self.sandbox:
            raise ConfigError("--sandbox confines only the built-in agent. Give your own agent a SandboxBackend.")
        else:
            os.chdir(self.workspace)
            found = load_runnable(self.agent, self.folder)
            if isinstance(found, Workflow):
                if self.model or self.base_url or self.mcp:
                    raise ConfigError(f"{self.agent} is a workflow, so it takes no --model, --base-url or --mcp.")
                return found
            assert isinstance(found, Agent)
            agent = found
            if self.model or self.base_url:
                model = resolve_model(self.model or agent.config.model, base_url=self.base_url)
                agent = agent.replace(model=model)
        if self.mcp:
            from perdure.cli.builtin import with_servers
            from perdure.cli.sign_in import signed_in_servers

            agent = with_servers(agent, signed_in_servers(self.mcp), is_builtin=self.agent is None)
        return agent

    def __str__(self) -> str:
        """As they would be typed."""
        words: list[str] = []
        for name, value in vars(self).items():
            if value and name != "folder":
                words += [_flag(name)] if value is True else [_flag(name), str(value)]
        return shlex.join(words)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _provider(model: str) -> str:
    return model.partition(":")[0].strip().lower()


def _absolute(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
