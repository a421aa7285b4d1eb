"""Tools that read, search and change the files of one folder, and run commands in it."""

from perdure.workspace.backend import Backend
from perdure.workspace.base import CoreBackendTool
from perdure.workspace.finding import GlobTool, GrepTool, ListDirectoryTool
from perdure.workspace.local import LocalBackend
from perdure.workspace.reading import ReadFileTool
from perdure.workspace.sandbox import SandboxBackend
from perdure.workspace.shell import ShellTool
from perdure.workspace.toolkit import workspace_tools
from perdure.workspace.writing import EditFileTool, WriteFileTool

__all__ = [
    "Backend",
    "CoreBackendTool",
    "EditFileTool",
    "GlobTool",
    "GrepTool",
    "ListDirectoryTool",
    "LocalBackend",
    "ReadFileTool",
    "SandboxBackend",
    "ShellTool",
    "WriteFileTool",
    "workspace_tools",
]
