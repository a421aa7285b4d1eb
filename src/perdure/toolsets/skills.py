"""`Skills`: instructions that a model reads only when it needs them."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from perdure.outputs import ErrorOutputModel, ToolOutputModel
from perdure.tools.base import Tool
from perdure.tools.function import tool
from perdure.types.errors import ConfigError, ToolError

if TYPE_CHECKING:
    from perdure.toolsets.skill_files import Skill

_USAGE = """\
Load the instructions of a skill. Before you start a task that fits one of these skills, load it and follow it. \
To read a file that its instructions mention, call again with `file`.

Skills:
"""


class Skills:
    """The skills in some folders, as the tool `load_skill`: `Agent(model, tools=[Skills("skills")])`.

    A skill is a folder with a SKILL.md. Names and descriptions are read now, and the rest when the model asks.
    A skill that cannot be read is left out with a warning. Of two with one name, the first is kept.
    """

    def __init__(self, folder: str | os.PathLike[str], *folders: str | os.PathLike[str]) -> None:
        self._skills, problems = _read_all([folder, *folders])
        if problems and not self._skills:
            raise ConfigError("\n".join(problems))
        for problem in problems or ([] if self._skills else [f"There is no SKILL.md in or below {folder}."]):
            warnings.warn(problem, stacklevel=2)
        catalogue = "\n".join(f"- {skill.name}: {skill.description}" for skill in self._skills.values())
        self._tool = tool(self._load, name="load_skill", description=_USAGE + catalogue, repeatable=True)

    @property
    def names(self) -> list[str]:
        return [skill.name for skill in self._skills.values()]

    async def list_tools(self) -> list[Tool]:
        return [self._tool] if self._skills else []

    def __repr__(self) -> str:
        return f"<Skills {', '.join(self.names)}>"

    def _load(self, name: str, file: str | None = None, offset: int = 1, column: int = 1) -> str | ToolOutputModel:
        """
        Args:
            name: The skill's name.
            file: A path within the skill. Leave it out to get the instructions.
            offset: The first line to read of a long file.
            column: Where to go on within a very long line.
        """
        if (skill := self._skills.get(name.strip().casefold())) is None:
            raise ToolError(f"There is no skill {name!r}. The skills are: {', '.join(self.names)}")
        return _read_file(skill, file, offset, column) if file else _instructions(skill)


def _read_all(folders: list[str | os.PathLike[str]]) -> tuple[dict[str, Skill], list[str]]:
    from perdure.toolsets.skill_files import find, read

    skills: dict[str, Skill] = {}
    problems, seen = [], set[Path]()
    for given in folders:
        if not isinstance(given, str | os.PathLike) or not os.fspath(given):
            raise ConfigError('Skills takes the paths of folders, such as Skills("skills", "~/.agents/skills")')
        path = Path(os.path.abspath(os.path.expanduser(given)))
        try:
            files = list(find(path.parent if path.name.lower() == "skill.md" else path, seen))
        except OSError as error:
            raise ConfigError(f"Cannot read the folder of skills {error.filename}: {error.strerror}") from None
        for file in files:
            try:
                skill = read(file)
                if (first := skills.setdefault(skill.name.casefold(), skill)) is not skill:
                    raise ConfigError(f"the skill in {first.folder.root} is also named {skill.name}. Rename one")
            except ConfigError as error:
                problems.append(f"The skill {file} is left out: {error}.")
    return skills, problems


def _instructions(skill: Skill) -> str:
    from perdure.toolsets.skill_files import MAX_LISTED

    try:
        text = skill.instructions() or skill.description
    except ConfigError as error:
        raise ToolError(f"The skill {skill.name} can no longer be read: {error}.") from None
    if not (files := skill.other_files()):
        return text
    listing = "\n".join([*files[:MAX_LISTED], *(["(and more)"] if len(files) > MAX_LISTED else [])])
    return f"{text}\n\nThis skill's folder is {skill.folder.root}. Its other files, to read with `file`:\n{listing}"


def _read_file(skill: Skill, file: str, offset: int, column: int) -> ToolOutputModel:
    from perdure.workspace import ReadFileTool

    path = file.replace("\\", "/")  # as a skill that was written on Windows names its files
    output: ToolOutputModel = ReadFileTool(skill.folder).execute(path=path, offset=offset, column=column)
    if isinstance(output, ErrorOutputModel):
        raise ToolError(output.message.replace("the workspace", "the skill's folder"))
    return output
