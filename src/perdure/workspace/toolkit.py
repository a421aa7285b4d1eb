"""All the workspace tools in one line."""

from perdure.tools.base import Tool
from perdure.workspace.base import Place, as_backend
from perdure.workspace.finding import GlobTool, GrepTool, ListDirectoryTool
from perdure.workspace.reading import ReadFileTool
from perdure.workspace.shell import ShellTool
from perdure.workspace.writing import EditFileTool, WriteFileTool


def workspace_tools(folder_or_backend: Place, *, read_only: bool = False, approval: bool = True) -> list[Tool]:
    """The four reading tools and, unless `read_only`, `write_file`, `edit_file` and `shell`.

    Those three ask for approval, unless `approval` is false or the backend is a sandbox. Each of them has
    `preview(arguments)`, which takes a pending call's arguments, changes nothing, and returns an output model: the
    diff, the command, or the error that the call would give. It blocks.
    """
    backend = as_backend(folder_or_backend)
    tools: list[Tool] = [ReadFileTool(backend), ListDirectoryTool(backend), GlobTool(backend), GrepTool(backend)]
    if not read_only:
        ask = approval and not backend.sandboxed
        tools += [kind(backend, approval=ask) for kind in (WriteFileTool, EditFileTool, ShellTool)]
    return tools
