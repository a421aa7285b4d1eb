"""Prices and context windows, from the table that genai-prices ships. It is slow to load, so it loads on first use."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

from perdure.types.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_TABLE_NAMES = {"openai-chat": "openai", "gemini": "google"}


def cost_of(usages: Iterable[Usage]) -> float | None:
    """Dollars in all, or None if any price is unknown. Each request is priced alone, since rates depend on its size."""
    total = 0.0
    for usage in usages:
        cost = _price(usage) if usage.cost is None else usage.cost
        if cost is None:
            return None
        total += cost
    return total


def window_of(model_id: str) -> int | None:
    """The context window, in tokens, of "provider:name"."""
    row = _look_up(model_id)
    return row[1].context_window if row else None


@lru_cache(maxsize=4096)
def _price(usage: Usage) -> float | None:
    if not usage.input_tokens or not (row := _look_up(usage.model)):
        return None  # no request is free of tokens, so these went unreported
    import genai_prices

    read = min(usage.cache_read_tokens, usage.input_tokens)
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=min(usage.cache_write_tokens, usage.input_tokens - read),
    )
    provider, model = row
    try:
        price = model.calc_price(counts, provider)
    except ValueError:
        return None
    # A model that is charged by the page or the minute is not free for having no price per token.
    is_free = price.model_price == genai_prices.types.ModelPrice()
    return float(price.total_price) if price.total_price or is_free else None


@lru_cache(maxsize=256)
def _look_up(model_id: str) -> tuple[Provider, ModelInfo] | None:
    from genai_prices.data_snapshot import get_snapshot

    provider, _, name = model_id.partition(":")
    name = name.removeprefix("models/")
    try:
        return get_snapshot().find_provider_model(name, None, _TABLE_NAMES.get(provider, provider), None)
    except LookupError:
        return None
