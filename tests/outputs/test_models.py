import base64
import csv
import io
import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import ConfigError, MediaPart, TextPart
from perdure.outputs import (
    CodeOutputModel,
    ErrorOutputModel,
    FileInfo,
    FileListOutputModel,
    FileType,
    MediaOutputModel,
    TableOutputModel,
    TextOutputModel,
    ToolOutputModel,
)
from perdure.outputs.wrap import from_api, wrap
from perdure.types.terminal import printable

CODE = "def hello():\n    print('world')"
MISSING = "File '/workspace/missing.py' does not exist"
HEADERS, ROWS = ["Name", "Type", "Size"], [["main.py", "file", "1.2KB"], ["utils.py", "file", "0.8KB"]]
TABLE = """\
┏━━━━━━━━━━┳━━━━━━┳━━━━━━━┓
┃ Name     ┃ Type ┃ Size  ┃
┡━━━━━━━━━━╇━━━━━━╇━━━━━━━┩
│ main.py  │ file │ 1.2KB │
│ utils.py │ file │ 0.8KB │
└──────────┴──────┴───────┘"""
EXAMPLES = [  # the model, its console text and its API dictionary
    (
        TextOutputModel(content="Operation completed successfully"),
        "Operation completed successfully",
        {"type": "text", "content": "Operation completed successfully"},
    ),
    (CodeOutputModel(content=CODE, language="python"), CODE, {"type": "code", "content": CODE, "language": "python"}),
    (
        FileListOutputModel(
            items=[
                FileInfo(name="main.py", path="/workspace/main.py", type=FileType.FILE),
                FileInfo(name="src", path="/workspace/src", type=FileType.DIRECTORY),
            ]
        ),
        "/workspace/\n├── main.py\n└── src/",
        {
            "type": "file_list",
            "items": [
                {"name": "main.py", "path": "/workspace/main.py", "type": "file"},
                {"name": "src", "path": "/workspace/src", "type": "directory"},
            ],
        },
    ),
    (
        ErrorOutputModel(error_type="FileNotFoundError", message=MISSING),
        f"FileNotFoundError: {MISSING}",
        {"type": "error", "error_type": "FileNotFoundError", "message": MISSING, "context": None},
    ),
    (
        MediaOutputModel(media_type="image/png", base64_data="iVBORw0KGgo...", filename="diagram.png"),
        "diagram.png (image/png, 10 bytes)",
        {"type": "media", "media_type": "image/png", "base64_data": "iVBORw0KGgo...", "filename": "diagram.png"},
    ),
    (TableOutputModel(headers=HEADERS, rows=ROWS), TABLE, {"type": "table", "headers": HEADERS, "rows": ROWS}),
]
each_example = pytest.mark.parametrize(("output", "text", "api"), EXAMPLES, ids=[row[2]["type"] for row in EXAMPLES])


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")


class Weather(ToolOutputModel):
    sky: str

    def handle_console(self):
        return f"Sky: {self.sky}"

    def handle_api(self):
        return {"type": "weather", "sky": self.sky}


def files(*paths):
    kinds = {True: FileType.DIRECTORY, False: FileType.FILE}
    return FileListOutputModel(
        items=[
            FileInfo(name=path.rstrip("/").rpartition("/")[2], path=path.rstrip("/"), type=kinds[path.endswith("/")])
            for path in paths
        ]
    )


@each_example
def test_the_handlers_return_and_do_not_print(output, text, api, capsys):
    assert (output.handle_console(), output.handle_api()) == (text, api)
    assert capsys.readouterr().out == ""
    assert from_api(json.loads(json.dumps(api))) == output


@each_example
def test_the_display_mode_is_read_on_each_call(output, text, api, capsys, monkeypatch):
    shown = f"{text}\n"
    assert (output.handle(), capsys.readouterr().out) == (text, shown)
    for mode, expected in {
        "API": (api, ""),
        "Hybrid": (api, shown),
        "console": (text, shown),
        "": (text, shown),
    }.items():
        monkeypatch.setenv("DISPLAY_MODE", mode)
        assert (output.handle(), capsys.readouterr().out) == expected


def test_an_unknown_display_mode_lists_the_three(monkeypatch):
    monkeypatch.setenv("DISPLAY_MODE", "web")
    with pytest.raises(ConfigError, match="console, api or hybrid, not 'web'"):
        TextOutputModel(content="").handle()


def test_a_subclass_needs_only_the_two_handlers(capsys):
    with pytest.raises(TypeError, match="abstract"):
        ToolOutputModel()
    assert Weather(sky="clear").handle_model() == '{"type":"weather","sky":"clear"}'
    assert (Weather(sky="clear").handle(), capsys.readouterr().out) == ("Sky: clear", "Sky: clear\n")


def test_a_subclass_of_a_built_in_is_printed_in_its_own_words(capsys):
    class Titled(TableOutputModel):
        def handle_console(self):
            return f"Files\n{super().handle_console()}"

    Titled(headers=HEADERS, rows=ROWS).handle()
    assert capsys.readouterr().out == f"Files\n{TABLE}\n"


def test_a_terminal_gets_colour_and_the_caller_does_not(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert CodeOutputModel(content=CODE, language="python").handle() == CODE
    assert re.search(r"\x1b\[\d+mdef\x1b\[0m", capsys.readouterr().out)
    ErrorOutputModel(error_type="Oops", message="no").handle()
    assert "\x1b[1;31mOops" in capsys.readouterr().out


def holding(text):
    """Each model, with `text` in every field that is shown."""
    return [
        TextOutputModel(content=text),
        CodeOutputModel(content=text, language="python"),
        CodeOutputModel(content=text, language=text),
        ErrorOutputModel(error_type=text, message=text, context={text: text, "nested": [text]}),
        MediaOutputModel(media_type=text, base64_data=text, filename=text),
        TableOutputModel(headers=[text], rows=[[text]]),
        FileListOutputModel(items=[FileInfo(name=text, path=f"{text}/{text}", type=FileType.SYMLINK)]),
        wrap([TextOutputModel(content=text), Weather(sky=text)]),
        from_api({"type": "other", "value": text}),
    ]


@pytest.mark.parametrize(
    "code", ["\x1b[2J", "\x1b]0;title\x07", "\x9b2J", "\r", "\b", "\0", "\x7f", "\u202e", "\ud800"], ids=ascii
)
def test_no_rendering_lets_a_control_through(code, capsys):
    for output in [*holding(f"a{code}z"), Weather(sky=code)]:
        returned = output.handle()
        assert capsys.readouterr().out.replace("\n", "").isprintable(), output
        assert isinstance(output, Weather) or returned.replace("\n", "").isprintable(), output


@pytest.mark.parametrize("markup", ["[bold]x[/bold]", "[/]", "[link=x]y", ":smile:"])
def test_no_rendering_obeys_markup(markup, capsys):
    for output in holding(markup):
        assert markup in output.handle()
        assert markup in capsys.readouterr().out, output


def test_printable_spells_out_controls_and_keeps_real_text():
    assert printable("ok\r\n\x1b[2Jrm\r\u202e") == "ok\n" + r"\x1b[2Jrm\r\u202e"
    assert printable("\tשלום 日本 👩\u200d💻\n") == "\tשלום 日本 👩\u200d💻\n"


def test_long_lines_are_never_cut(capsys):
    for output in holding("§" * 500):
        output.handle()
        assert capsys.readouterr().out.count("§") == output.handle_console().count("§") >= 500, output


def test_a_table_too_wide_for_the_terminal_still_shows_every_cell(capsys):
    TableOutputModel(headers=[f"h{n}" for n in range(40)], rows=[["§§"] * 40]).handle()
    assert capsys.readouterr().out.count("§") == 80


def test_an_ascii_terminal_gets_escapes_not_a_crash(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    TextOutputModel(content="café").handle()
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\n"


@pytest.mark.parametrize(
    ("output", "tree"),
    [
        (files(), "(no files)"),
        (files("a.py"), "./\n└── a.py"),
        (files("src/"), "./\n└── src/"),
        (files("/a", "/b"), "/\n├── a\n└── b"),
        (files("src/app/a.py", "src/app/b.py"), "src/app/\n├── a.py\n└── b.py"),
        (
            files("src/a/x.py", "README", "src/", "src/b.py"),
            "./\n├── src/\n│   ├── a/\n│   │   └── x.py\n│   └── b.py\n└── README",
        ),
        (files("a\n└── b"), "./\n└── a\\n└── b"),
    ],
)
def test_files_are_drawn_as_a_tree(output, tree):
    assert output.handle_console() == tree


def test_a_very_deep_path_is_drawn():
    assert files("top", "d/" * 1500 + "leaf").handle_console().endswith("└── leaf")


def test_ragged_and_empty_tables():
    assert "│ 1 │ 2 │\n│   │   │" in TableOutputModel(headers=["a"], rows=[["1", "2"], []]).handle_console()
    assert TableOutputModel(headers=[], rows=[]).handle_console() == "(no rows)"
    assert TableOutputModel(headers=["a", "b"], rows=[]).handle_model() == "a,b\n(no rows)"


def test_the_model_reads_compact_text():
    text, code, listing, _, _, table = (output.handle_model() for output, _, _ in EXAMPLES)
    assert (text, code) == ("Operation completed successfully", CODE)
    assert listing == "/workspace/main.py\n/workspace/src/"
    assert table == "Name,Type,Size\nmain.py,file,1.2KB\nutils.py,file,0.8KB"
    error = ErrorOutputModel(error_type="Busy", message="later", context={"host": "db", "tries": (1, 2)})
    assert error.handle_model() == "Busy: later\n  host: db\n  tries: [1,2]"


@given(st.lists(st.lists(st.text('a,"\n\r é'), min_size=1), min_size=2))
def test_the_model_can_tell_the_cells_of_any_table_apart(rows):
    text = TableOutputModel(headers=rows[0], rows=rows[1:]).handle_model()
    assert list(csv.reader(io.StringIO(text, newline=""))) == rows


def test_the_model_sees_media_as_media_under_its_true_type():
    png = b"\x89PNG\r\n\x1a\n" + bytes(2040)
    output = MediaOutputModel(media_type="image/jpeg", base64_data=base64.encodebytes(png).decode(), filename="a.jpg")
    assert output.handle_model() == [
        TextPart("a.jpg (image/jpeg, 2.0 KB)"),
        MediaPart("image/png", png, filename="a.jpg"),
    ]


@pytest.mark.parametrize(
    ("output", "text"),
    [
        (MediaOutputModel.from_bytes(b"<svg/>", "image/svg+xml"), "<svg/>"),
        (MediaOutputModel.from_bytes(b"PK\3\4", "application/zip"), "application/zip, 4 bytes: not shown"),
        (MediaOutputModel.from_bytes(b"", "image/png"), "its data is empty"),
        (MediaOutputModel(media_type="image/png", base64_data="iVBORw0KGgo..."), "its data is not base64"),
    ],
)
def test_media_that_no_provider_takes_becomes_text(output, text):
    assert text in output.handle_model()


def test_rich_is_loaded_only_to_render():
    program = (
        "import sys; from perdure.outputs.wrap import wrap; output = wrap({'a': 1});"
        "output.handle_api(); output.handle_model(); print('rich' in sys.modules);"
        "output.renderable(); print('rich' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]
