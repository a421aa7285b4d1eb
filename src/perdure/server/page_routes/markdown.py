"""Markdown as a tree of tokens, from which the page builds nodes. No HTML is ever made."""

import asyncio
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from perdure.journal.codec import to_json
from perdure.types.errors import ConfigError

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

router = APIRouter()
MAX_CHARACTERS = 100_000  # in one request; the page shows a longer text as it was written
_DEEPEST = 40  # emphasis nests without limit


class Texts(BaseModel):
    texts: Annotated[list[str], Field(max_length=200)]


@router.post("/markdown")
async def parse_markdown(body: Texts) -> Response:
    if sum(map(len, body.texts)) > MAX_CHARACTERS:
        raise ConfigError(f"At most {MAX_CHARACTERS} characters of Markdown are read at a time")
    trees = await asyncio.to_thread(lambda: [_tree(_parser().parse(text)) for text in body.texts])
    return Response(to_json(trees), media_type="application/json")


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # A link's definition would be drawn as nothing, and whoever inspects a reply must see all of it.
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("reference")


def _tree(tokens: list["Token"]) -> list[Any]:
    """A node is a string, or has a `type`, a `tag`, `attrs` and `children`. One too deep gives only its text."""
    levels: list[list[Any]] = [[]]
    for token in tokens:
        children = levels[min(len(levels) - 1, _DEEPEST)]
        if token.nesting < 0:
            levels.pop()
        elif token.type == "inline":
            children += _tree(token.children or [])
        elif token.type == "text":
            children.append(token.content)
        else:
            levels.append(inner := [token.content] if token.content else [])
            if not (token.nesting and len(levels) > _DEEPEST + 1):
                kind, attrs = (
                    token.type.removesuffix("_open"),
                    token.attrs | {"info": token.info, "tight": token.hidden},
                )
                children.append({"type": kind, "tag": token.tag, "attrs": attrs, "children": inner})
            if not token.nesting:
                levels.pop()
    return levels[0]
