import base64
import os
import re
import tracemalloc

import pytest

from tests.workspace.conftest import fill

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def test_a_small_file_is_its_plain_content(root, tools):
    fill(root, {"notes.txt": "one\ntwo", "src/app.py": "x = 1\n", "empty": ""})
    read = tools["read_file"].execute
    assert read(path="notes.txt").handle_api() == {"type": "text", "content": "one\ntwo"}
    assert read(path=str(root / "src/app.py")).handle_api() == {
        "type": "code",
        "content": "x = 1\n",
        "language": "python",
    }
    assert read(path="empty").content == ""


def test_images_and_pdfs_are_media_and_other_binaries_are_named(root, tools, call):
    fill(root, {"shot": PNG, "a.pdf": b"%PDF-1.4\n", "a.bin": bytes(range(256)), "big.png": PNG + bytes(5_000_000)})
    image = tools["read_file"].execute(path="shot")
    assert (image.media_type, base64.b64decode(image.base64_data), image.filename) == ("image/png", PNG, "shot")
    assert tools["read_file"].execute(path="a.pdf").media_type == "application/pdf"
    assert "a.bin is a binary file (unknown type, 256 bytes)" in call("read_file", path="a.bin")
    assert "over the limit of 5 MB" in call("read_file", path="big.png")


@pytest.mark.parametrize(
    "text",
    ["".join(f"line {n} é\n" for n in range(30_000)), "a\n" + "0123456789" * 30_000 + "\nb\n" + "c" * 40_000],
    ids=["many lines", "long lines"],
)
def test_following_the_hints_reads_every_character_once(root, call, text):
    fill(root, {"big.txt": text})
    seen, position = "", {}
    while True:
        page = call("read_file", path="big.txt", **position)
        assert len(page) < 41_000
        if not (hint := re.search(r"(\n\[Line \d+ goes on|\[Lines [^.]*)\. Continue with (.*)\.\]$", page)):
            break
        seen += page[: hint.start()]
        position = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", hint[2])}
    assert seen + page == text


def test_offset_and_limit(root, call):
    fill(root, {"a.txt": "1\n2\n3\n4\n5"})
    assert call("read_file", path="a.txt", offset=2, limit=2) == "2\n3\n[Lines 2-3 of 5. Continue with offset=4.]"
    assert call("read_file", path="a.txt", offset=4, limit=2) == "4\n5"
    assert "whose last line is 5" in call("read_file", path="a.txt", offset=6)


def test_a_huge_line_takes_little_memory(root, call):
    fill(root, {"huge.txt": b"x" * 50_000_000 + b"needle\nend\n"})
    tracemalloc.start()
    try:
        assert call("read_file", path="huge.txt", offset=2) == "end\n"
        assert call("read_file", path="huge.txt").endswith("column=40001.]")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert call("grep", pattern="needle") == f"huge.txt:1:…{'x' * 50}needle"


def test_a_missing_file_suggests_close_names(root, call):
    fill(root, {"notes.txt": "", "src/config.py": "", "README.md": ""})
    assert call("read_file", path="note.txt") == "FileNotFoundError: note.txt does not exist. Did you mean notes.txt?"
    assert call("read_file", path="lib/config.py").endswith("Did you mean src/config.py?")
    assert call("read_file", path="readme").endswith("Did you mean README.md?")
    assert call("read_file", path="zebra.csv").endswith("zebra.csv does not exist.")


def test_a_pipe_or_folder_is_refused_at_once(root, call):
    os.mkfifo(root / "pipe")
    os.mkfifo(root / ".gitignore")
    assert "not a regular file" in call("read_file", path="pipe")
    assert "not a regular file" in call("write_file", path="pipe", content="x")
    assert "not a regular file" in call("edit_file", path="pipe", old_text="a", new_text="b")
    assert "Is a folder" in call("read_file", path=".")
    assert call("grep", pattern="x") == "No matches."
    assert "pipe (special file)" in call("list_directory")


@pytest.mark.parametrize(
    "way", ["../outside/secret.txt", "{outside}/secret.txt", "link/secret.txt", "alias", "dangling"]
)
def test_a_path_that_leaves_the_workspace_is_refused(root, call, way):
    outside = root.parent / "outside"
    fill(outside, {"secret.txt": "secret"})
    (root / "link").symlink_to(outside)
    (root / "alias").symlink_to(outside / "secret.txt")
    (root / "dangling").symlink_to(outside / "new.txt")
    path = way.format(outside=outside)
    for name, arguments in {
        "read_file": {},
        "list_directory": {},
        "glob": {"pattern": "*"},
        "grep": {"pattern": "secret"},
        "write_file": {"content": "x"},
        "edit_file": {"old_text": "secret", "new_text": "x"},
    }.items():
        assert "outside the workspace" in call(name, path=path, **arguments)
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("secret.txt", "secret")]


def test_searches_do_not_follow_links_or_patterns_out(root, call):
    fill(root.parent, {"work-other/secret.txt": "secret"})
    (root / "link").symlink_to(root.parent / "work-other")
    (root / "alias.md").symlink_to(root.parent / "work-other/secret.txt")
    (root / "loop").symlink_to("loop")
    assert call("grep", pattern="secret") == "No matches."
    assert call("glob", pattern="**/*.txt") == "(no files)"
    for pattern in ("../work-other/*", "link/*", f"{root.parent}/*/*.txt"):
        assert "outside the workspace" in call("glob", pattern=pattern)
    assert "symbolic links" in call("read_file", path="loop")


def test_a_link_swapped_in_after_the_check_is_not_followed(root, backend, call, monkeypatch):
    fill(root.parent, {"outside/a.txt": "secret"})
    (root / "sub").symlink_to(root.parent / "outside")
    monkeypatch.setattr(backend, "_locate", lambda path: path.split("/"))  # as it was while `sub` was a folder
    assert "Not a directory" in call("read_file", path="sub/a.txt")
    assert "Not a directory" in call("write_file", path="sub/a.txt", content="x")
    assert "Not a directory" in call("grep", path="sub", pattern="secret")


@pytest.mark.parametrize("name", ["-rf", "--help", "$(touch made); `touch made` & 'x'", "[id].tsx", "~$a.txt"])
def test_shell_characters_and_leading_dashes_stay_text(root, call, name):
    assert call("write_file", path=name, content=f"{name}\n").startswith("Created")
    assert call("read_file", path=name) == f"{name}\n"
    assert call("glob", pattern=name) == name
    assert call("grep", pattern=name, path=name, literal=True) == f"{name}:1:{name}"
    assert os.listdir(root) == [name]


def test_a_name_that_is_not_utf8_works_as_it_is_listed(root, call):
    folder, name = os.fsdecode(b"d\xe9j\xe0"), os.fsdecode(b"caf\xe9")
    fill(root, {f"{folder}/{name}": "old"})
    listed = call("glob", pattern="caf*")
    call("edit_file", path=listed, old_text="old", new_text="new")
    assert call("read_file", path=listed) == (root / folder / name).read_text() == "new"
    fill(root, {os.path.join(folder, os.fsdecode(b"caf\xe8")): "a twin"})
    assert "does not exist" in call("read_file", path=listed)
    (root.parent / "outside").write_text("secret")
    (root / name).symlink_to(root.parent / "outside")
    assert "outside the workspace" in call("read_file", path="caf\ufffd")


def test_nul_and_lone_surrogates_break_no_encoder(root, call):
    (root / os.fsdecode(b"caf\xe9.txt")).write_text("hit")
    fill(root, {"late.txt": "x" * 9000 + "\0"})
    assert call("list_directory") == "caf\ufffd.txt\nlate.txt"
    assert call("grep", pattern="hit") == "caf\ufffd.txt:1:hit"
    assert call("read_file", path="late.txt").endswith("x\ufffd")
    for path in ("a\0b", "a\ud800b"):
        assert b"Error" in call("read_file", path=path).encode()
