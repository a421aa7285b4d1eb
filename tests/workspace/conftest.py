import pytest

from perdure.workspace import LocalBackend, SandboxBackend, workspace_tools
from tests.support.needs import missing, program


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def sandbox(folder, **options):
    program("bwrap")
    try:
        return SandboxBackend(folder, **options)
    except ValueError as error:
        missing(str(error))


@pytest.fixture(params=[LocalBackend, sandbox], ids=["local", "sandbox"])
def backend(request, root):
    return request.param(root)


@pytest.fixture
def tools(backend):
    return {tool.name: tool for tool in workspace_tools(backend)}


@pytest.fixture
def call(tools):
    """Call a tool by name, and get what the model would read."""

    def call(name, /, **arguments):
        content = tools[name].execute(**arguments).handle_model()
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    return call


def fill(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())
