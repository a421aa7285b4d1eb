"""Times the finding tools on 100,000 files, beside git. Run it as `python benchmarks/workspace.py`."""

import subprocess
import tempfile
import timeit
from pathlib import Path

from perdure.workspace import GlobTool, GrepTool, ListDirectoryTool


def best(work):
    return min(timeit.repeat(work, number=1, repeat=3))


with tempfile.TemporaryDirectory() as folder:
    text = "".join(f"value_{n} = compute({n}, 'some text')\n" for n in range(40))
    for package in range(1_000):
        (parent := Path(folder, f"area{package // 50}", f"package{package}")).mkdir(parents=True)
        for module in range(100):
            (parent / f"module{module}.py").write_text(text)
    Path(folder, ".gitignore").write_text("".join(f"*.x{n}\nout{n}/\n/docs/gen{n}\n" for n in range(50)))
    subprocess.run(["git", "init", "-q", folder], check=True)

    listing = ["ls-files", "-o", "--exclude-standard"]
    for name, work, git in [
        ("list_directory", lambda: ListDirectoryTool(folder).execute(), [*listing, "--directory"]),
        ("glob, cut at 500", lambda: GlobTool(folder).execute(pattern="*.py"), [*listing, "*.py"]),
        ("glob, no match", lambda: GlobTool(folder).execute(pattern="**/*.rs"), [*listing, "*.rs"]),
        ("grep, plain text", lambda: GrepTool(folder).execute(pattern="absent"), ["grep", "--untracked", "absent"]),
        (
            "grep, expression",
            lambda: GrepTool(folder).execute(pattern="x[0-9]+y"),
            ["grep", "--untracked", "-E", "x[0-9]+y"],
        ),
    ]:
        ours, theirs = best(work), best(lambda git=git: subprocess.run(["git", *git], cwd=folder, capture_output=True))
        print(f"{name:18} {ours:5.2f} s   git {theirs:5.2f} s   ratio {ours / theirs:.1f}")
