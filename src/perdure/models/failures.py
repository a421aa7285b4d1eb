"""Sorting whatever a server says went wrong into the kinds of `ModelError`."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from perdure.types.errors import ModelError, ModelErrorKind

MAX_RETRY_AFTER = 120.0  # seconds; rate limits are by the minute, so a longer wait means that a quota is spent

# What an error's type or code stands for, where it arrives inside HTTP 200 with no status of its own.
_STATUS_SIGNS = (
    (429, r"rate.?limit|resource_exhausted|too.many.requests|throttling"),
    (401, r"authentication|unauthenticated|unauthorized|permission"),
    (500, r"server_error|overloaded|api_error|unavailable|internal|timeout"),
    (
        400,
        r"invalid|not_found|bad.?request|too_large|failed_precondition|image|mismatch|unsupported|validation|_policy",
    ),
)
_QUOTA = (
    r"insufficient[_ ](quota|balance|credits|funds)|credit balance|billing_(error|hard_limit|not_active)"
    r"|exceeded your current quota|quota (is |has been )?exhausted|spend(ing)? (limit|cap)|api usage limits"
)
_BAD_KEY = r"api[_ -]?key[_ ](is )?(not valid|invalid|expired)|(invalid|incorrect)[_ ](x-)?api[_ -]?key"
_OVERFLOW = (
    r"context_length_exceeded|exceeds? (the )?(available |model's |maximum )*context|(prompt|input) is too long"
    r"|maximum (context|prompt|model) length|input token count.{0,40}exceeds|reduce the length|too large for model"
    r"|exceed_context_size_error|(greater|longer) than the (model's )?context length|context.window.exceed"
    r"|exceeded model token limit|request_too_large"
)
_FILTERED = r"content_filter|content_policy_violation|content management policy|flagged (as|for|by)|invalid_prompt"
_SAFETY_CODE = (
    r"policy_violation|(bio|cyber|content|safety|usage)_policy|content_filter\b|moderation_blocked|invalid_prompt"
)
_MISSPOKE = r"tool_use_failed|json_validate_failed|output_parse_failed"  # the model's slip, blamed on the request
_WINDOW = (
    r"n_ctx\W{1,4}(\d+)|> ([\d,]+) maximum|with ([\d,]+) maximum context|tokens allowed \(?([\d,]+)"
    r"|context limit: \d+ \+ \d+ > (\d+)"
    r"|(?:context (?:length|size|window)|(?:prompt|model) length|limit)(?: is| of| is only)? \(?(\d[\d,]{2,})"
)
_WAIT = r"(?:retrydelay\W{1,4}|(?:try again|retry) (?:in|after) )((?:[\d.]{1,12} ?(?:ms|[hms]))+)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_REMEDIES: dict[ModelErrorKind, str] = {
    "quota": "Check the account's plan and credit, or use another model.",
    "rate_limit": "If this persists, set requests_per_minute or max_concurrency on the model.",
    "overflow": "Shorten the input, or use a model with a larger context window.",
}


def classify(body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for a failed response, or for an error object inside a successful one. `body` is bytes or JSON."""
    try:
        error = _innermost(_parse(body) if isinstance(body, bytes) else body)
        evidence = json.dumps(error, ensure_ascii=False)[:20_000].lower()
    except RecursionError:
        error, evidence = {}, ""
    status = status or _status_within(error)
    wait = _wait_in_headers(headers or {})
    if wait is None and (hint := re.search(_WAIT, evidence)):
        wait = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"(\d+(?:\.\d+)?) ?(ms|[hms])", hint[1]))

    is_safety_stop = re.search(_SAFETY_CODE, f"{error.get('code')} {error.get('type')}", re.I)
    kind = "refusal" if is_safety_stop else _kind(status, evidence, wait)
    message = _message(error).rstrip(". ") + (f" (HTTP {status})." if status else ".")
    if wait is not None and wait > MAX_RETRY_AFTER and kind in ("rate_limit", "server", "timeout"):
        kind = "quota"
        message += f" The server asks for a wait of {wait:,.0f} seconds."
    remedy = "Check the model's name and base_url." if status == 404 else _REMEDIES.get(kind, "")
    if "/v1/responses" in evidence:
        remedy = "Name the model as openai:NAME, or on Azure as azure-responses:NAME."
    retryable = _server_verdict(kind, headers or {})
    if kind == "rate_limit" and _can_never_fit(evidence):
        retryable, remedy = False, "No wait can help: shorten the input, lower max_output_tokens, or raise the limit."
    window = _window(evidence) if kind == "overflow" else None
    message = f"{message} {remedy}".strip()
    return ModelError(message, kind, status=status, retry_after=wait, context_window=window, retryable=retryable)


def refusal(reason: str) -> ModelError:
    return ModelError(f"the answer was refused: {reason.rstrip('. ')}. Rephrase, or use another model.", "refusal")


def _kind(status: int | None, evidence: str, wait: float | None) -> ModelErrorKind:
    if status == 429 or (status == 413 and "rate_limit" in evidence):
        # Gemini words its limits by the minute as a spent quota; only the quota's id, or a wait, tells them apart.
        spent = re.search(_QUOTA, evidence) and (wait is None or "insufficient_quota" in evidence)
        return "quota" if spent or "perday" in evidence else "rate_limit"
    if re.search(_MISSPOKE, evidence):  # first, since it quotes what the model wrote
        return "protocol"
    if status == 402 or re.search(_QUOTA, evidence):
        return "quota"
    if status == 413 or re.search(_OVERFLOW, evidence):
        return "overflow"
    if re.search(_FILTERED, evidence) and (status or 400) < 500:
        return "refusal"
    if status in (401, 403) or re.search(_BAD_KEY, evidence):
        return "auth"
    if status in (408, 504):
        return "timeout"
    if status is None or status in (409, 425, 498, 499) or (status >= 500 and status not in (501, 505)):
        return "server"
    return "request"


def _server_verdict(kind: ModelErrorKind, headers: Mapping[str, str]) -> bool | None:
    """Whether the server says to try again. It is not believed of a safety stop, or of what has another cure."""
    verdict = {"true": True, "false": False}.get(headers.get("x-should-retry", "").strip().lower())
    return None if kind in ("refusal", "overflow", "quota") else verdict


def _can_never_fit(evidence: str) -> bool:
    """Whether one request is over a whole minute's allowance."""
    if sizes := re.search(r"limit:? (\d{1,12}),(?: used:? \d+,)? requested:? ~?(\d{1,12})", evidence):
        return int(sizes[2]) > int(sizes[1])
    return bool(re.search(r"request (is )?too large|tokens must be reduced|\blimit: 0\b", evidence))


def _parse(body: bytes) -> object:
    text = body.decode("utf-8-sig", "replace").strip()
    try:
        return json.loads(text.removeprefix("data:"))
    except ValueError:
        return re.sub(r"<[^<>]*>", " ", text)  # a gateway's HTML page


def _innermost(error: object) -> dict[str, Any]:
    if isinstance(error, list) and error:
        error = error[0]
    if not isinstance(error, dict):
        return {"message": str(error or "")}
    return _innermost(inner) if isinstance(inner := error.get("error"), dict) and inner else error


def _message(error: dict[str, Any]) -> str:
    said = next(filter(None, map(error.get, ("message", "detail", "error", "code", "type"))), "no reason was given")
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        return f"{said}: {metadata['raw']}"  # a router passing on its upstream's words
    field = error.get("param")  # OpenAI's words often leave out what they are about
    return f"{field}: {said}" if isinstance(field, str) and field not in str(said) else str(said)


def _status_within(error: dict[str, Any]) -> int | None:
    labels = [str(error.get(key)) for key in ("status_code", "code", "status", "type")]
    if number := next((label for label in labels if re.fullmatch(r"[45]\d\d", label)), None):
        return int(number)
    return next((status for label in labels for status, sign in _STATUS_SIGNS if re.search(sign, label, re.I)), None)


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * scale
    if not value:
        return None
    from email.utils import mktime_tz, parsedate_tz

    try:
        # The server's own clock, where it gives it, so that a skewed one does not turn seconds into hours.
        then, now = parsedate_tz(value), parsedate_tz(headers.get("date", ""))
        return max(0.0, mktime_tz(then) - (mktime_tz(now) if now else time.time())) if then else None
    except (ValueError, OverflowError):
        return None


def _window(evidence: str) -> int | None:
    match = re.search(_WINDOW, evidence)
    digits = next(filter(None, match.groups())).replace(",", "") if match else ""
    return int(digits) if 3 <= len(digits) <= 9 else None
