import asyncio
import codecs
import json
import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.context import AgentContext
from perdure.workspace import EditFileTool
from perdure.workspace.document import Document
from tests.support.needs import program
from tests.workspace.conftest import fill

CLEAN = "# café\ndef price():\n    return 1  # £\n\nend"
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 crlf": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: text.encode("latin-1"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_however_saved_is_read_searched_and_edited_like_a_clean_one(root, call, save):
    file = root / "a.py"
    file.write_bytes(save(CLEAN))
    file.chmod(0o751)
    assert call("read_file", path="a.py") == CLEAN
    assert call("grep", pattern="^# café$|£$") == "a.py:1:# café\na.py:3:    return 1  # £"

    old, new = "café\ndef price():\n    return 1", "café\ndef price():\n    # naïve\n    return 2"
    assert "\n-    return 1  # £\n+    # naïve\n+    return 2  # £\n" in call(
        "edit_file", path="a.py", old_text=old, new_text=new
    )
    assert file.read_bytes() == save(CLEAN.replace(old, new))

    call("write_file", path="a.py", content="déjà\nvu\n")
    assert file.read_bytes() == save("déjà\nvu\n")
    assert (file.stat().st_mode & 0o777, os.listdir(root)) == (0o751, ["a.py"])


def test_mixed_endings_and_stray_bytes_are_kept(root, call):
    fill(root, {"a.txt": b"\xc3\xa9\xc3\xa9 \xff\x81\r\none\ntwo\r\nthree\r"})
    call("edit_file", path="a.txt", old_text="ÿ\x81\none\ntwo\nthree", new_text="ÿ\x81\none\n→\nthree")
    assert (root / "a.txt").read_bytes() == b"\xc3\xa9\xc3\xa9 \xff\x81\r\none\n\xe2\x86\x92\r\nthree\r"


@settings(max_examples=400)
@given(st.lists(st.sampled_from(["a", "b", "é", "\n", "\r\n"]), min_size=1, max_size=12).map("".join), st.data())
def test_an_edit_changes_the_text_as_replace_would(raw, data):
    document = Document.parse(raw.encode())
    start = data.draw(st.integers(0, len(document.text) - 1))
    old = document.text[start : start + data.draw(st.integers(1, 5))]
    new = data.draw(st.text("ab\n", max_size=4))
    starts = [match.start() for match in re.finditer(re.escape(old), document.text)]
    assert Document.parse(document.replace(starts, old, new)).text == document.text.replace(old, new)
    assert document.replace(starts, old, old) == raw.encode()


def test_text_that_latin_1_cannot_hold(root, call):
    fill(root, {"a.txt": b"caf\xe9"})
    assert "cannot hold '→'" in call("edit_file", path="a.txt", old_text="caf", new_text="→")
    assert (root / "a.txt").read_bytes() == b"caf\xe9"
    assert "now UTF-8" in call("write_file", path="a.txt", content="é→")
    assert (root / "a.txt").read_text() == "é→"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("nothing like it", "x", "No match: old_text was not found in a.py. Read the file"),
        ("if ready:\n  go()", "x", "differs only in spacing"),
        ("if redy:", "x", "line 1: if ready:"),
        ("go()", "x", "Several matches: old_text occurs 2 times in a.py, at lines 2, 3"),
        ("zz", "x", "Several matches"),
        ("ready", "ready", "No change"),
        ("", "x", "old_text"),
    ],
)
def test_an_edit_that_cannot_be_made_says_why(root, old, new, said):
    fill(root, {"a.py": (text := "if ready:\n    go()\ngo()\nzzz\n")})
    assert said in EditFileTool(root).execute(path="a.py", old_text=old, new_text=new).message
    assert (root / "a.py").read_text() == text


@pytest.mark.parametrize(("lines", "old"), [(40, "line 20\n"), (40, "line"), (30_000, "line"), (30_000, "7\n")])
def test_the_diff_is_a_true_patch(root, lines, old):
    fill(root, dict.fromkeys(["a.txt", "copy.txt"], "".join(f"line {n}\n" for n in range(lines)) + "last line"))
    diff = EditFileTool(root).execute(path="a.txt", old_text=old, new_text="row", replace_all=True)
    subprocess.run([program("patch"), "-sF0", "copy.txt"], cwd=root, input=diff.content.encode(), check=True)
    assert (root / "copy.txt").read_text() == (root / "a.txt").read_text()


def test_a_failed_write_leaves_the_old_file_whole(root, call, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    fill(root, {"a.txt": "old"})
    monkeypatch.setattr(os, "fsync", full)
    assert "a.txt: No space left on device" in call("edit_file", path="a.txt", old_text="old", new_text="new")
    assert [(file.name, file.read_text()) for file in root.iterdir()] == [("a.txt", "old")]


def test_writing_makes_folders_and_goes_through_an_inner_link(root, call):
    assert call("write_file", path="a/b/c.txt", content="x\r\n") == "Created a/b/c.txt (3 bytes)."
    (root / "link").symlink_to("a/b/c.txt")
    call("edit_file", path="link", old_text="x", new_text="y")
    assert (root / "link").is_symlink()
    assert (root / "a/b/c.txt").read_bytes() == b"y\r\n"


async def test_parallel_edits_of_one_file_all_land(root):
    fill(root, {"a.txt": "".join(f"<{n}>" for n in range(20))})
    edit = EditFileTool(root)
    calls = [edit.validate({"path": "a.txt", "old_text": f"<{n}>", "new_text": "."}).value for n in range(20)]
    await asyncio.gather(*(edit.run(AgentContext("run"), inputs) for inputs in calls))
    assert (root / "a.txt").read_text() == "." * 20


def test_a_preview_shows_the_change_and_makes_none(root, tools):
    fill(root, {"a.txt": "old\n"})
    change = "--- a.txt\n+++ a.txt\n@@ -1 +1 @@\n-old\n+new\n"
    assert tools["edit_file"].preview({"path": "a.txt", "old_text": "old", "new_text": "new"}).content == change
    assert tools["write_file"].preview({"path": "a.txt", "content": "new\n"}).content == change
    assert tools["write_file"].preview({"path": "b/c", "content": "x\n"}).content.endswith("@@ -0,0 +1 @@\n+x\n")
    assert tools["shell"].preview({"command": "touch made"}).content == "touch made"
    assert "No match" in tools["edit_file"].preview({"path": "a.txt", "old_text": "?", "new_text": "!"}).message
    assert [(file.name, file.read_text()) for file in root.iterdir()] == [("a.txt", "old\n")]


@pytest.mark.parametrize(
    ("saved", "shown"),
    [
        ("  café\u00a0noir", r'"  café\u00a0noir"'),
        ("  cafe\u0301 noir", r'"  cafe\u0301 noir"'),
        ("  café\u200b noir", r'"  café\u200b noir"'),
        ("  café noir  ", '"  café noir  "'),
        ("\tcafé noir", r'"\tcafé noir"'),
    ],
)
def test_a_difference_that_cannot_be_seen_is_spelt_out(root, saved, shown):
    fill(root, {"a.txt": f"menu\nthe drinks:\n{saved}\nend\n"})
    edit = EditFileTool(root).execute
    assert edit(path="a.txt", old_text="drinks:\n  café noir\nend", new_text="x").message.endswith(f"Line 3 is {shown}")
    edit(path="a.txt", old_text=json.loads(shown), new_text="tea")
    assert (root / "a.txt").read_text() == "menu\nthe drinks:\ntea\nend\n"
