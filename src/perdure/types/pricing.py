"""Prices and context windows, from the table that genai-prices ships. It is slow to load, so it loads on first use."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from operator import mul
from typing import TYPE_CHECKING

from perdure.types.errors import ConfigError
from perdure.types.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, TieredPrices

_TABLE_NAMES = {
    "openai-chat": "openai",
    "azure-responses": "azure",
    "gemini": "google",
    "vertex": "google",
    "bedrock": "aws",
    "bedrock-chat": "aws",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Price:
    """Dollars for a million tokens. Cached tokens cost the same as other input, unless they are given a price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name in ("input", "output", "cache_read", "cache_write"):
            rate = getattr(self, name)
            if not ((rate is None and "cache" in name) or (isinstance(rate, int | float) and 0 <= rate < math.inf)):
                raise ConfigError(f"Price.{name} must be a number of dollars from 0 up, not {rate!r}")


def charge(price: Price, usage: Usage) -> float:
    read, written = _cached(usage)
    dollars = (usage.input_tokens - read - written) * price.input + usage.output_tokens * price.output
    dollars += read * (price.input if price.cache_read is None else price.cache_read)
    dollars += written * (price.input if price.cache_write is None else price.cache_write)
    return dollars / 1e6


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
    if not row and (own := re.match(r"bedrock.*\b(anthropic|openai)\.(.*)|vertex:(claude.*)", model_id)):
        row = _look_up(f"{own[1] or 'anthropic'}:{own[2] or own[3]}")  # a cloud changes the price, but not the window
    return row[1].context_window if row else None


def _cached(usage: Usage) -> tuple[int, int]:
    read = min(usage.cache_read_tokens, usage.input_tokens)
    return read, min(usage.cache_write_tokens, usage.input_tokens - read)


@lru_cache(maxsize=4096)
def _price(usage: Usage) -> float | None:
    if not usage.input_tokens or not (row := _look_up(usage.model)):
        return None  # no request is free of tokens, so these went unreported
    read, written = _cached(usage)
    if rates := _rates(row[1], usage.input_tokens):
        counts = (usage.input_tokens - read - written, read, written, usage.output_tokens)
        return float(sum(map(mul, rates, counts)) / 1_000_000)
    return _price_by_library(usage, *row)


def _rates(model: ModelInfo, input_tokens: int) -> list[Decimal] | None:
    """For fresh, read, written and output tokens, if a model is charged by those alone.

    A store prices every reply, and the library's general calculation would be a fifth of what a turn costs.
    """
    prices = model.get_prices(datetime.now(UTC))
    fresh, output = prices.input_mtok, prices.output_mtok
    if not (fresh and output) or prices.requests_kcount:
        return None
    cached = [fresh if rate is None else rate for rate in (prices.cache_read_mtok, prices.cache_write_mtok)]
    return [_at_tier(rate, input_tokens) for rate in (fresh, *cached, output)]


def _at_tier(rate: Decimal | TieredPrices, input_tokens: int) -> Decimal:
    if isinstance(rate, Decimal):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)


def _price_by_library(usage: Usage, provider: Provider, model: ModelInfo) -> float | None:
    import genai_prices

    read, written = _cached(usage)
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )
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
