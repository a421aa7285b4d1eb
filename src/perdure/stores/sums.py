"""Usage, from the sums that a store has found to the rows that it answers with."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple

import msgspec

from perdure.ports.operations import UsageQuery, UsageRow

COLUMNS = ("agent", "model", "day")  # what usage can be grouped by, besides a metadata key


class Sum(NamedTuple):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0  # of those that have a price
    unpriced: int = 0

    def plus(self, other: Sequence[Any], sign: int = 1) -> "Sum":
        return Sum(*(mine + sign * theirs for mine, theirs in zip(self, other, strict=True)))


def hidden_labels(query: UsageQuery, groups: Iterable[Any]) -> list[str]:
    """The labels of the groups whose value is not kept in clear."""
    return [] if query.group_by in COLUMNS else [tag[1:] for tag in groups if tag and tag.startswith("#")]


def usage_rows(query: UsageQuery, sums: Mapping[Any, Sum], metadata: Mapping[str, Mapping[str, Any]]) -> list[UsageRow]:
    """`metadata` has, for each hidden label that some session still has, that session's."""
    groups, nameless = [], Sum()
    for key, total in sums.items():
        if (group := _group(query, key, metadata)) is None:
            nameless = nameless.plus(total)
        else:
            groups.append((group, total))
    groups.append((None, nameless))
    rows = [_row(group, total) for group, total in groups if total.requests or query.group_by is None]
    if query.group_by == "day":
        return sorted(rows, key=lambda row: row.group)
    return sorted(rows, key=lambda row: (-row.input_tokens - row.output_tokens, str(row.group)))


def _group(query: UsageQuery, key: Any, metadata: Mapping[str, Mapping[str, Any]]) -> Any:
    if query.group_by == "day":
        return date(1970, 1, 1) + timedelta(days=key)
    if key is None or query.group_by is None or query.group_by in COLUMNS:
        return key
    return metadata.get(key[1:], {}).get(query.group_by) if key.startswith("#") else msgspec.json.decode(key)


def _row(group: Any, total: Sum) -> UsageRow:
    cost = round(total.cost, 10) + 0.0  # the sums of floats differ in their last digits with the order of adding
    return UsageRow(group, *total[:3], None if total.unpriced else cost, cost)
