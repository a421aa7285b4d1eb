import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from perdure.workspace import GlobTool, GrepTool, ListDirectoryTool
from perdure.workspace.standalone.search import matching_lines
from perdure.workspace.standalone.walk import walk
from tests.support.needs import program
from tests.workspace.conftest import fill


def paths(output):
    return [item.path for item in output.items]


def test_listing_and_searching_respect_gitignore(root, call):
    ignore = "\ufeff*.log\r\n!keep.log\r\nbuild/\r\n"
    files = ["a.py", "a.log", "keep.log", "build/b.py", "src/c.py", "src/gen.py", ".git/config", ".hidden", "local"]
    fill(root, dict.fromkeys(files, "hit\n") | {".gitignore": ignore, "src/.gitignore": "/gen.py"})
    fill(root, {".git/info/exclude": "local", "build/.cache/x.log": "hit"})
    assert call("list_directory").split() == [".gitignore", ".hidden", "a.py", "keep.log", "src/"]
    assert call("glob", pattern="**/*.py").split() == ["a.py", "src/c.py"]
    assert call("grep", pattern="hit").split() == [".hidden:1:hit", "a.py:1:hit", "keep.log:1:hit", "src/c.py:1:hit"]
    # What is asked for by name is not hidden.
    assert call("grep", pattern="hit", path="build").split() == ["build/.cache/x.log:1:hit", "build/b.py:1:hit"]
    assert call("grep", pattern="hit", path="a.log") == "a.log:1:hit"


def test_a_workspace_inside_a_repository_inherits_its_rules(root):
    fill(root, {".git/HEAD": "", ".gitignore": "node_modules\n/app/out", "app/node_modules/x": "", "app/out": ""})
    fill(root, {"app/main.js": ""})
    assert paths(ListDirectoryTool(root / "app").execute()) == ["main.js"]


FILES = ["a", "b.c", "ab", "d/a", "d/b.c", "d/e/a", "d/e/ab", "e/d/b.c", "e/a b", "e/#a", "e/!a", "e/B1"]
PIECES = ["a", "b.c", "d", "e", "*", "**", "?", "*.c", "a*", "*b*", "[ab]", "[!a]*", "[a-d]", r"\#a", r"\!a", "a b"]
RULE = st.builds(
    lambda sign, start, pieces, end: sign + start + "/".join(pieces) + end,
    st.sampled_from(["", "", "!"]),
    st.sampled_from(["", "/"]),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=3),
    st.sampled_from(["", "/", "  "]),
)


@given(st.lists(RULE, max_size=5), st.lists(RULE, max_size=3))
@example(["*", "!*/", "!*.c"], [])
@example(["/*", "!/d", "d/**", "!d/a"], ["!b.c"])
@example(["[[:upper:]][0-9]", "[", "[z-a]", "#a", "[]a]"], [])
def test_ignore_rules_agree_with_git(outer, inner):
    with tempfile.TemporaryDirectory() as folder:
        fill(
            Path(folder), dict.fromkeys(FILES, "") | {".gitignore": "\n".join(outer), "d/.gitignore": "\n".join(inner)}
        )
        git = [program("git"), "-C", folder, "-c", f"core.excludesFile={os.devnull}"]
        subprocess.run([*git, "init", "-q", "--template="], check=True, capture_output=True)
        listed = subprocess.check_output([*git, "ls-files", "-zo", "--exclude-standard"], text=True)
        found = [path for path, kind, _ in walk(folder, [], recursive=True, skipped=[]) if kind == "file"]
    assert sorted(found) == sorted(listed.split("\0")[:-1])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", ["a.py", "src/b.py", "src/deep/c.py"]),
        ("./*.py", ["a.py"]),
        ("src/*.py", ["src/b.py"]),
        ("src/**/*.py", ["src/b.py", "src/deep/c.py"]),
        ("*/*/?.py", ["src/deep/c.py"]),
        ("*.{ts,tsx}", ["src/d.ts", "src/e.tsx"]),
        ("{root}/src/[a-c].py", ["src/b.py"]),
        ("deep", ["src/deep"]),
        ("*a" * 30 + "*b", []),
    ],
)
def test_glob_patterns(root, pattern, expected):
    fill(root, dict.fromkeys(["a.py", "src/b.py", "src/deep/c.py", "src/d.ts", "src/e.tsx", "a" * 200], ""))
    assert paths(GlobTool(root).execute(pattern=pattern.replace("{root}", str(root)))) == expected


def test_grep_options(root, call):
    fill(root, {"a.py": "def Run():\n    run(1)\n", "src/b.md": "run\n", "c.bin": b"run\0"})
    assert call("grep", pattern="^run$") == "src/b.md:1:run"
    assert call("grep", pattern="run", glob="*.py", ignore_case=True) == "a.py:1:def Run():\na.py:2:    run(1)"
    assert call("grep", pattern="run(", literal=True) == "a.py:2:    run(1)"
    assert "It is a binary file, and was not searched" in call("grep", pattern="run", path="c.bin")
    assert "The pattern is not valid: missing )" in call("grep", pattern="run(")
    assert call("grep", pattern="x", path="srcs").endswith("Did you mean src?")


ATOMS = ["a", "b", " ", ".*", "^", "$", "|", r"\A", r"\Z", r"\b", r"\s*", r"\w+", "[^a]*+", r"(?!\s)", r"(?<!\s)"]


@given(st.lists(st.sampled_from(ATOMS), min_size=1, max_size=3), st.lists(st.text("ab \n", min_size=1), max_size=3))
@example([r"\A", "b"], ["a\nb\n"])
@example(["a", r"(?!\s)"], ["a\nb\n"])
def test_grep_finds_what_a_search_of_each_line_would(atoms, pieces):
    pattern, lines = "".join(atoms), "".join(pieces).splitlines()
    expected = [(number, line) for number, line in enumerate(lines, 1) if re.search(pattern, line)]
    assert list(matching_lines(iter(pieces), re.compile(pattern, re.MULTILINE))) == expected


def test_a_list_that_is_cut_short_says_so(root, call):
    fill(root, {f"{n:03}.txt": "hit" for n in range(500)})
    assert "Cut short" not in call("list_directory")
    fill(root, {"500.txt": "hit"})
    assert "499.txt\n[Cut short: these are the first 500." in call("list_directory")
    assert "499.txt\n[Cut short: these are the first 500." in call("glob", pattern="*.txt")
    assert "199.txt:1:hit\n[Cut short: these are the first 200." in call("grep", pattern="hit")


def test_a_catastrophic_expression_skips_the_file_and_says_so(root):
    fill(root, {"a.txt": "a" * 100 + "!", "b.txt": "aaa"})
    assert (
        GrepTool(root).execute(pattern="^(a+)+$").content.startswith("b.txt:1:aaa\n[The pattern was too slow on a.txt.")
    )


def test_python_files_in_the_workspace_are_never_imported(root, monkeypatch):
    fill(root, {f"{name}.py": "raise SystemExit(9)" for name in ("json", "select", "standalone", "sitecustomize")})
    monkeypatch.setenv("PYTHONPATH", str(root))
    assert len(GlobTool(root).execute(pattern="*.py").items) == 4


@pytest.mark.parametrize(
    ("pattern", "hint"), [(r"one\|two", "a|b"), ("[[:alpha:]]ne", "no classes"), (r"one\ntwo", "Each line")]
)
def test_a_pattern_of_another_dialect_is_not_just_no_match(root, pattern, hint):
    (root / "a.txt").write_text("one\ntwo\n")
    assert hint in GrepTool(root).execute(pattern=pattern).content
    assert GrepTool(root).execute(pattern=pattern, literal=True).content == "No matches."
