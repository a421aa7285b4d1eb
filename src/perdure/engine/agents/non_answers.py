"""Replies that would end a run, and yet are no answer."""

import json
import re
from collections.abc import Collection

from perdure.engine.agents.stretch import AgentStretch
from perdure.engine.agents.unwrapping import enclosed, pieces_of_json
from perdure.journal.entries import AnswerRejected
from perdure.journal.transcript import ANSWER_TOOL
from perdure.types.errors import LimitError, ModelError
from perdure.types.messages import Message

MAX_REMINDERS = 2  # in a row
_REMINDERS = {
    "empty": "Your reply was empty. Go on with the task, or give your answer.",
    "cut": "Your reply reached its output limit before it said anything. Think less, and give your answer.",
}
# How the common families of open models begin a call.
_CALL_TEXT = r"""(?x)
    (<(\w+:)?tool_calls?>|<\|tool_call\|>|<\|python_tag\|>|<function_calls?>|<TOOLCALL>)\s*([\[{<]|[\w.-]+\s*[<(])
    |\[TOOL_CALLS\]\s*(\[|[\w.-]+(\[ARGS\])?\{)|<function=[\w.-]+>|<[|｜]tool[_▁]calls?[_▁](section_)?(begin|start)[|｜]>
    |<\|channel\|>commentary\ to=|functools\[\{"""
_PYTHON_CALL = r"(?:```tool_code\s+(?:print\()?(?:default_api\.)?|\[)([\w.-]+)\("
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


def asks_again(stretch: AgentStretch, answer: str) -> bool:
    """Remind the model, and say so, if its reply was no answer. Raises where that will not help."""
    run, config = stretch.scope.run, stretch.config
    missing, is_typed = run.missing_answer, stretch.definition.output is not None
    if missing and run.reminders < MAX_REMINDERS and not (is_typed and missing == "empty"):  # which fails to validate
        _remind(stretch, _REMINDERS[missing])
        return True
    if missing == "cut":
        problem = f"{config.model_id} spent its whole output limit on thought, {MAX_REMINDERS + 1} times in a row."
        raise LimitError(f"{problem} Raise its max_output_tokens, or lower thinking_level.", "max_output_tokens")
    if _is_call(answer, config.tools.keys() - {ANSWER_TOOL}, may_be_json=is_typed):
        _remind(stretch, "That call was written as text, so it did not run.")  # for a run that is resumed
        raise ModelError(
            f"{config.model_id} wrote a tool call as text, and it was not run. Most likely its server has no tool "
            "parser for this model: vLLM needs --tool-call-parser, and llama.cpp needs --jinja.",
            "unsupported",
        )
    return False


def _remind(stretch: AgentStretch, text: str) -> None:
    stretch.log.stage(AnswerRejected(Message.user(text), is_reminder=True))


def _is_call(answer: str, tools: Collection[str], *, may_be_json: bool) -> bool:
    """Whether the whole reply is a call. One that an answer quotes is not."""
    text = answer.strip()
    if text.startswith("```tool_code") or (text.startswith("[") and text.endswith(")]")):  # written as Python
        return (found := re.match(_PYTHON_CALL, text)) is not None and found[1] in tools
    if text.startswith("```") and text.endswith("```"):
        text = enclosed(text)
    if not (tools and text.endswith((">", "}", "]", ")"))):
        return False
    if re.match(_CALL_TEXT, text):
        return not (may_be_json and ANSWER_TOOL in text and not any(f'"{name}"' in text for name in tools))
    if may_be_json or not text.startswith(("[", "{")):
        return False
    pieces = pieces_of_json(text)
    is_all_json = re.sub(r"[\s;]", "", text) == re.sub(r"[\s;]", "", "".join(pieces))
    return is_all_json and _name_called(json.loads(pieces[0])) in tools


def _name_called(value: object) -> str | None:
    """Of a call as open models write it, or as it stands in OpenAI's format."""
    value = value.get("tool_calls", value) if isinstance(value, dict) and len(value) == 1 else value
    value = value[0] if isinstance(value, list) and value else value
    call = value.get("function", value) if isinstance(value, dict) else value
    if not (isinstance(call, dict) and call.keys() <= _CALL_KEYS and call.keys() & {"arguments", "parameters"}):
        return None
    return name if isinstance(name := call.get("name"), str) else None
