"""The models that the manual and the examples name are ones that their vendors' SDKs still list."""

import inspect
import re
from typing import get_args

from tests.support.needs import ROOT

FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/**/*.md")]


def named(pattern):
    names = {(name, file.name) for file in FILES for name in re.findall(pattern, file.read_text("utf-8"))}
    assert names
    return names


def test_openai():
    from openai.types.shared import chat_model

    ending = re.findall(r'"([^"]+)"', inspect.getsource(chat_model).partition("Deprecated values:")[2])
    assert "gpt-5-mini" in ending
    current = set(get_args(chat_model.ChatModel)) - set(ending)
    assert not {(name, file) for name, file in named(r"\bgpt-\d[\w.-]*\w|\bgpt-\d") if name not in current}


def test_anthropic():
    from anthropic.resources.messages.messages import DEPRECATED_MODELS
    from anthropic.types import Model

    current = set(get_args(get_args(Model)[0])) - set(DEPRECATED_MODELS)
    assert not {(name, file) for name, file in named(r"\bclaude-[a-z]+-\d[\w-]*") if name not in current}
