"""Questions, signals and timers: those that are open, and how each ended."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from perdure import Wait
from perdure.cli.display.calls import Gutter
from perdure.cli.display.paint import one_line, styled
from perdure.cli.display.tables import show_table
from perdure.events import WaitEnded

_DEEPEST_SHAPE = 4
_VERBS = {"question": "ask", "signal": "receive", "timer": "timer", "tool": "front end's tool"}


def moment(time: datetime) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def shape(schema: Any, whole: dict[str, Any], depth: int = 0) -> str:
    """A JSON Schema on one line, such as `{"last4": string, "note"?: string}`."""
    if not isinstance(schema, dict) or depth > _DEEPEST_SHAPE:
        return "…"
    if "$ref" in schema:
        return shape(whole.get("$defs", {}).get(str(schema["$ref"]).rpartition("/")[2]), whole, depth + 1)
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return " | ".join(map(_json, choices))
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(shape(one, whole, depth + 1) for one in choices)
    if fields := schema.get("properties"):
        marks = {name: "" if name in schema.get("required", ()) else "?" for name in fields}
        named = (f"{_json(name)}{marks[name]}: {shape(one, whole, depth + 1)}" for name, one in fields.items())
        return f"{{{', '.join(named)}}}"
    if "items" in schema:
        return f"[{shape(schema['items'], whole, depth + 1)}, …]"
    return str(schema.get("format") or schema.get("type") or "any JSON")


def how_to_answer(wait: Wait) -> str:
    schema = wait.schema or {}
    if schema.get("type") == "boolean":
        return "y: yes · n: no"
    wanted = shape(schema, schema)
    return "Type your answer." if wanted == "string" else f"Answer with {wanted}"


def opened(wait: Wait) -> RenderableType:
    until = moment(wait.expires_at) if wait.expires_at else ""
    if wait.kind == "timer":
        return one_line(("◷ ", "blue"), (wait.workflow, "bold"), (f" sleeps until {until}", ""))
    facts = [f"takes {shape(wait.schema, wait.schema)}" if wait.schema else "", until and f"times out at {until}"]
    body = [styled(" · ".join(filter(None, facts)), "dim")] if any(facts) else []
    if wait.kind == "question":
        title = one_line(("◆ ", "yellow"), (wait.workflow, "bold"), (" asks", ""))
        return Group(title, Gutter(Group(styled(wait.name), *body), style="yellow"))
    awaited = "the signal" if wait.kind == "signal" else "a front end to run"
    title = one_line(("◷ ", "blue"), (wait.workflow, "bold"), (f" waits for {awaited} {wait.name}", ""))
    return Group(title, *map(Gutter, body))


def ended(wait: Wait, ending: WaitEnded, most_lines: int | None) -> RenderableType:
    has_value = ending.outcome in ("answered", "signalled")
    if has_value or (ending.outcome, wait.kind) == ("expired", "timer"):
        mark, note = ("● ", "green"), f"  answered by {ending.by}" if ending.outcome == "answered" and ending.by else ""
    else:
        mark, note = ("○ ", "yellow"), "  timed out" if ending.outcome == "expired" else "  no longer waited for"
    title: Text = one_line(mark, (_VERBS[wait.kind], "bold"), (f" {wait.name}", ""), (note, "dim"))
    return Group(title, Gutter(styled(_json(ending.value)), most_lines)) if has_value else title


def show_waits(found: Sequence[tuple[str, Wait]]) -> None:
    """Each wait comes with its session's id."""
    rows = [
        [
            (session_id, ""),
            (wait.id, "dim"),
            (wait.kind, "bold yellow" if wait.kind == "question" else "blue"),
            (moment(wait.expires_at) if wait.expires_at else "-", "dim"),
            (wait.name, ""),
        ]
        for session_id, wait in found
    ]
    show_table(("SESSION", "WAIT", "KIND", "UNTIL", "FOR"), rows)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
