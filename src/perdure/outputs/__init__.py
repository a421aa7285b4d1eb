"""What tools return: one value with a rendering for a terminal, one for an API and one for the model."""

from perdure.outputs.base import ToolOutputModel
from perdure.outputs.files import FileInfo, FileListOutputModel, FileType
from perdure.outputs.media import MediaOutputModel
from perdure.outputs.table import TableOutputModel
from perdure.outputs.text import CodeOutputModel, ErrorOutputModel, TextOutputModel

__all__ = [
    "CodeOutputModel",
    "ErrorOutputModel",
    "FileInfo",
    "FileListOutputModel",
    "FileType",
    "MediaOutputModel",
    "TableOutputModel",
    "TextOutputModel",
    "ToolOutputModel",
]
