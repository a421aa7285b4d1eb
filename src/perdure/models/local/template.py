"""A model's chat template.

mistral.rs can render one itself, but its Python binding drops the tool calls from messages, and does not show the
prompt, which is needed to count its tokens.
"""

import json
import re
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from perdure.models.local.folder import read_json
from perdure.types.errors import ModelError

Chat = list[dict[str, Any]]  # messages in the form that templates take

_TRAINING_MARKS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_PROBE = "xyzzy"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_PROBE_CALL = {"id": "123456789", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
_HELLO = {"role": "user", "content": "Hello"}


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, str] | None = None, control_tokens: Iterable[str] = ()) -> None:
        # A template is a stranger's code, hence the sandbox.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        source = _TRAINING_MARKS.sub(lambda mark: f"{mark[1]}{'endif' if mark[2] else 'if true'}{mark[3]}", source)
        names = {"raise_exception": _raise, "strftime_now": time.strftime, **(tokens or {})}
        self._template = jinja.from_string(source, globals=names)
        self._control = re.compile("|".join(re.escape(token) for token in control_tokens if token[1:]) or "(?!)")

    @classmethod
    def of(cls, name: str, folder: Path) -> "ChatTemplate":
        config = read_json(folder / "tokenizer_config.json")
        source = read_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
        if (file := folder / "chat_template.jinja").is_file():
            source = file.read_text("utf-8-sig", errors="replace")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source}
            source = named.get("tool_use") or named.get("default")
        if not isinstance(source, str) or not source:
            raise ModelError(f"{name} has no chat template. Name an instruction-tuned model.")
        tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        added = read_json(folder / "tokenizer.json").get("added_tokens", [])
        try:
            return cls(source, tokens, [token["content"] for token in added if token.get("special")])
        except TemplateError as error:
            raise ModelError(f"The chat template of {name} cannot be read: {error}") from error

    def render(self, chat: Chat, tools: Sequence[dict[str, Any]] = (), *, thinking: bool = False) -> str:
        """The prompt, up to where the model's reply begins."""
        try:
            return self._template.render(
                messages=self._defuse(chat),
                tools=self._defuse(list(tools)) or None,
                add_generation_prompt=True,
                enable_thinking=thinking,
            )
        except Exception as error:
            raise ModelError(f"The model's chat template refuses this conversation: {error}") from error

    def _defuse(self, value: Any) -> Any:
        """Split control tokens with a zero-width space, so that a file which holds one cannot end a turn."""
        if isinstance(value, str):
            return self._control.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", value)
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        return [self._defuse(item) for item in value] if isinstance(value, list) else value

    # What a template can do is found by trying it: many mention a feature and then drop it.

    @cached_property
    def takes_system(self) -> bool:
        return self._shows_probe([{"role": "system", "content": _PROBE}, _HELLO])

    @cached_property
    def takes_tools(self) -> bool:
        return self._shows_probe([_HELLO], [_PROBE_TOOL])

    @cached_property
    def takes_calls(self) -> bool:
        return self._shows_probe(_exchange(_PROBE_CALL, ""))

    @cached_property
    def takes_results(self) -> bool:
        return self._shows_probe(_exchange({**_PROBE_CALL, "function": {"name": "other", "arguments": {}}}, _PROBE))

    def _shows_probe(self, chat: Chat, tools: Sequence[dict[str, Any]] = ()) -> bool:
        try:
            return _PROBE in self.render(chat, tools)
        except ModelError:
            return False


def _exchange(call: dict[str, Any], result: str) -> Chat:
    return [
        _HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": call["id"], "name": "other"},
    ]
