import os
import subprocess
import sys

import pytest

from perdure import Agent, ConfigError
from perdure.testing import ScriptedModel, call
from perdure.toolsets import Skills

REFUNDS = "---\nname: refunds\ndescription: How to refund a café order.\n---\n\n# Refunds\n\nSee policy/limits.md.\n"


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def skill(name):
    return f"---\nname: {name}\ndescription: About {name}.\n---\nDo {name}."


async def use(skills, *calls):
    """What the model is offered, and what it is told for each call."""
    model = ScriptedModel([call("load_skill", **arguments) for arguments in calls], "Done.")
    await Agent(model, tools=[skills]).run("Go")
    told = [result.content for message in model.requests[1].messages for result in message.tool_results]
    return model.requests[0], told


async def test_only_names_and_descriptions_come_first(tmp_path):
    files = {"refunds/SKILL.md": REFUNDS, "refunds/policy/limits.md": "At most 50.", "refunds/.DS_Store": b"\0"}
    calls = {"name": "refunds"}, {"name": "Refunds", "file": "policy\\limits.md"}, {"name": "returns"}
    first, (instructions, limits, unknown) = await use(Skills(save(tmp_path, files)), *calls)
    assert first.tools[0].description.endswith("\n- refunds: How to refund a café order.")
    assert "policy" not in repr(first)
    assert instructions.startswith("# Refunds\n\nSee policy/limits.md.\n")
    assert instructions.endswith("`file`:\npolicy/limits.md")
    assert "At most 50." in limits
    assert "The skills are: refunds" in unknown


async def test_nothing_outside_a_skill_is_read(tmp_path):
    save(tmp_path, {"a/SKILL.md": skill("a"), "ab/SKILL.md": skill("ab"), "ab/own.txt": "PRIVATE", "key": "PRIVATE"})
    (tmp_path / "a/link").symlink_to(tmp_path / "key")
    (tmp_path / "a/up").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "a/.pipe")
    paths = ["../key", "..\\key", "../ab/own.txt", str(tmp_path / "key"), "link", "up/key"]
    calls = [{"name": "a", "file": path} for path in [*paths, ".pipe", "nul\0"]]
    _, (instructions, *told) = await use(Skills(tmp_path), {"name": "a"}, *calls)
    assert instructions == "Do a."
    assert all("outside the skill's folder" in text for text in told[: len(paths)])
    assert len(told) == len(calls) and "PRIVATE" not in str(told)


@pytest.mark.parametrize(
    "saved",
    [
        REFUNDS.encode("utf-8-sig"),
        REFUNDS.replace("\n", "\r\n").encode("utf-16"),
        REFUNDS.replace("\n", "\r").encode("cp1252"),
        "\n\n" + REFUNDS.replace("\n", " \n", 4),
        REFUNDS.replace("name: refunds\n", ""),
        REFUNDS.replace("name: refunds", "Name: 'refunds'  # short\nargument-hint: [order] [why]\nmetadata:\n\ta: b"),
        REFUNDS.replace("description: How to", "description: >-\n  How to\n "),
        REFUNDS.replace("description: How to", "bad: a: b\ndescription: |\n  How to\n\n "),
        REFUNDS.replace("description: ", "description:"),
    ],
)
async def test_a_skill_as_people_save_it(tmp_path, saved):
    first, [told] = await use(Skills(save(tmp_path, {"refunds/skill.md": saved})), {"name": "refunds"})
    assert first.tools[0].description.endswith("\n- refunds: How to refund a café order.")
    assert told == "# Refunds\n\nSee policy/limits.md."


@pytest.mark.parametrize(
    "description", ["Use when: a refund is due", "For ticket #12 and later", "[beta] Refunds", '"Sorry" letters', "no"]
)
async def test_a_description_that_is_not_quoted(tmp_path, description):
    [tool] = await Skills(save(tmp_path, {"SKILL.md": f"---\nname: 007\ndescription: {description}\n---"})).list_tools()
    assert tool.description.endswith(f"\n- 007: {description}")


def test_where_skills_are_found(tmp_path):
    names = ["team/a", "team/a/examples/inner", "team/deep/er/b", "team/node_modules/c", "store/d", "own/e"]
    save(tmp_path, {f"{name}/SKILL.md": skill(name.rpartition("/")[2]) for name in names})
    (tmp_path / "team/linked").symlink_to(tmp_path / "store/d")
    (tmp_path / "team/loop").symlink_to(tmp_path / "team")
    assert Skills(tmp_path / "team", tmp_path / "store", tmp_path / "own/e/SKILL.md").names == ["a", "b", "d", "e"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("# Only a title", "does not begin with front matter"),
        ("---\nname: bad\n---\nText", "has no description"),
        (f"---\ndescription: {'[' * 5000}\n---", "description is over 4,096 characters"),
        (skill("bad") + "x" * (1 << 20), "is over 1 MB"),
        (skill("a"), "is also named a"),
    ],
    ids=range(5),
)
def test_a_bad_skill_is_named_and_the_rest_are_kept(tmp_path, content, said):
    with pytest.warns(UserWarning, match=f"bad/SKILL.md is left out: .*{said}"):
        assert Skills(save(tmp_path, {"a/SKILL.md": skill("a"), "bad/SKILL.md": content})).names == ["a"]


async def test_a_folder_with_nothing_usable(tmp_path):
    with pytest.raises(ConfigError, match=r"skils: No such file"):
        Skills(tmp_path / "skils")
    with pytest.warns(UserWarning, match=r"no SKILL\.md"):
        assert await Skills(tmp_path).list_tools() == []
    (save(tmp_path, {"a/notes": "", "elsewhere.md": skill("a")}) / "a/SKILL.md").symlink_to(tmp_path / "elsewhere.md")
    with pytest.raises(ConfigError, match="Link the whole folder"):
        Skills(tmp_path)


def test_the_package_loads_no_dependency():
    script = "import sys, perdure.toolsets; assert 'yaml' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
