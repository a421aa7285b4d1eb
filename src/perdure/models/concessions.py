"""Finding a request that a provider will take, from what it says of one that it refused.

Tables of what each model takes go stale, so they only choose what is tried first.
"""

import re
from collections.abc import Iterator

from perdure.models.thinking import EFFORTS, Thinking
from perdure.ports.model import ModelRequest
from perdure.types.errors import ModelError
from perdure.types.messages import MediaPart, Message

# What a writer is to leave out: features by their names below, ways of thinking, efforts, and pieces of media.
Refused = frozenset[str | MediaPart]

_NO = (
    r"(not|n't) (be )?(support|allow|permit|accept|avail|enabled)|unsupported|deprecated|unknown|unrecognized|\bonly\b"
)
# What a request can do without, and the signs that a provider refuses it, as it would in every later request too.
_FEATURES = {
    "native": r"signature|encrypted.content|thinking.{0,30}block|'reasoning'|reasoning_(content|details)|srvtoolu_",
    "encrypted reasoning": r"encrypted content is not supported|\binclude\b.*encrypted_content",
    "schema": r"response_format|(config|text)\.format|json_?schema|grammar|schemas? .{0,12}too (complex|many)",
    "tool_choice": r"tool.?choice|forc\w+ tool|function.?calling.?config",
    "usage": r"stream_options|include_usage",
    "top_p": rf"^(?=.*top_?p\b).*({_NO}|cannot both|must be unset)",
    "temperature": rf"^(?=.*temperature).*({_NO}|must be (1|unset)\b)",
    "reasoning summaries": r"reasoning.summar",
    "the output limit's usual name": rf"^(?=.*\bmax_(completion_)?tokens).*({_NO})",
}
_OF_THE_SESSION = ("native", "schema")
_THINKING = r"effort|thinking|reasoning"
_REFUSING = rf"{_NO}|invalid|one of|(should|must) be|expected"
_THINKING_WITH_TOOLS = r"tools with reasoning.effort"
_ALLOWED = r"(?:\bsupported \w+(?: are|:)|\b(?:allowed|valid) \w+(?: are|:)|one of|(?:should|must) be)(.*)"
_MEDIA = r"image|audio|\bpdf\b|\bfile\b|file_(data|url)|media.type|mime|multi-?modal|vision|(fetch|download).*url"
_TOO_MANY = r"too many|at most|maximum (number )?of|many-image|more than"
_TRIED_SINGLY = 3  # pieces of media; more are left out together


def of_the_model(refused: Refused) -> Refused:
    """Those that hold in any session."""
    return frozenset(one for one in refused if isinstance(one, str) and one not in _OF_THE_SESSION)


def circumstances(request: ModelRequest) -> object:
    """What a model takes depends on these: many take a temperature only when they do not think."""
    return request.thinking_level, bool(request.tools)


class Concessions:
    """The search for one request."""

    def __init__(self, model_name: str, request: ModelRequest) -> None:
        self._model_name = model_name
        self._request = request
        self._suspects: Iterator[Refused] | None = None
        self._on_trial: Refused = frozenset()
        self._about_tools: ModelError | None = None
        self.cause: ModelError | None = None  # an earlier failure that explains more than the latest

    def after(self, failure: ModelError, refused: Refused, thinking: Thinking | None) -> Iterator[Refused]:
        """What to leave out next, the likeliest first."""
        if failure.kind not in ("request", "refusal"):
            return
        # Less the model's name, which may well hold "thinking" or "vision".
        complaint = re.sub(rf"(?<!\w){re.escape(self._model_name)}(?!\w)", "", str(failure)).lower()
        if failure.kind == "request":
            named = [feature for feature, signs in _FEATURES.items() if re.search(signs, complaint)]
            yield from (refused | {feature} for feature in named if feature not in refused)
            if re.search(_THINKING_WITH_TOOLS, complaint):
                self._about_tools = failure
                if (
                    self._request.thinking_level is None
                ):  # one that was asked for is not dropped for the sake of a route
                    yield refused | {"reasoning with tools"}
            elif _is_about_thinking(complaint, thinking) and (not named or "'reasoning'" in complaint):
                if self._about_tools or "reasoning with tools" in refused:
                    self.cause = self._about_tools
                elif thinking:
                    yield from _other_thinking(complaint, refused, thinking)
        if re.search(_MEDIA, complaint):
            self._suspects = self._suspects or _suspects(self._request, failure, refused)
            for suspects in self._suspects:
                others, self._on_trial = refused - self._on_trial, suspects
                yield others | suspects
                refused = others | suspects


def _is_about_thinking(complaint: str, sent: Thinking | None) -> bool:
    quotes_effort = sent is not None and bool(sent.effort) and f"'{sent.effort}'" in complaint
    return bool(re.search(_REFUSING, complaint)) and (quotes_effort or bool(re.search(_THINKING, complaint)))


def _other_thinking(complaint: str, refused: Refused, sent: Thinking) -> Iterator[Refused]:
    listing = re.search(_ALLOWED, complaint)
    allowed = set(re.findall(r"\w+", listing[1] if listing else "")).intersection(EFFORTS)
    if sent.effort and (allowed or re.search(rf"\b{sent.effort}\b", complaint)):
        ruled_out = {sent.effort, *(set(EFFORTS) - allowed if allowed else ())}
        yield refused | {f"effort {effort}" for effort in ruled_out}
    yield refused | {sent.way}


def _suspects(request: ModelRequest, failure: ModelError, refused: Refused) -> Iterator[Refused]:
    """Sets of media to leave out, the smallest first. A provider seldom says which piece it means."""
    messages = request.messages
    roles = [message.role for message in reversed(messages)]
    if failure.kind == "refusal":  # it stands for the run that brought the media, but must not end the session
        messages = messages[: len(messages) - 1 - roles.index("user")] if "user" in roles else ()
    elif roles[0] == "user":  # what the user has just sent is never dropped
        messages = messages[:-1]
    answered = len(roles) - roles.index("assistant") if "assistant" in roles else 0
    new, old = (
        list(dict.fromkeys(media for message in some for media in _media_of(message) if media not in refused))
        for some in (messages[answered:], messages[:answered])
    )
    for group in (old, new) if re.search(_TOO_MANY, str(failure), re.I) else (new, old):
        if 1 < len(group) <= _TRIED_SINGLY:
            yield from (frozenset([media]) for media in group)
        if group:
            yield frozenset(group)
    if new and old:
        yield frozenset(new + old)


def _media_of(message: Message) -> list[MediaPart]:
    own = [part for part in message.parts if type(part) is MediaPart]
    return own + [media for result in message.tool_results for media in result.media]
