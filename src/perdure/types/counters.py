"""A conversation's turn and token accounting, shared by standalone states and sessions."""

import logging

from msgspec import Struct

from perdure.types.errors import DecodeError
from perdure.types.messages import StopReason

_DRIFT_WORTH_A_WARNING = 2
_logger = logging.getLogger("perdure.tokens")


class Counters(Struct, omit_defaults=True):
    iteration: int = 0
    stop_reason: StopReason | None = None
    total_tokens: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    last_input_tokens: int | None = None
    last_estimate_at_report: int | None = None
    last_estimate_divergence: float | None = None

    def check(self) -> None:
        for name in self.__struct_fields__:
            if isinstance(value := getattr(self, name), int | float) and not 0 <= value < 2**63:
                raise DecodeError(name, f"expected a number from 0 up, got {value}")

    def add(self, input_tokens: int, output_tokens: int) -> None:
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.total_tokens += input_tokens + output_tokens

    def report(self, input_tokens: int, estimate: int) -> None:
        self.last_input_tokens = input_tokens
        self.last_estimate_at_report = estimate
        self.last_estimate_divergence = input_tokens / estimate if estimate else None

    @property
    def has_drifted(self) -> bool:
        """Whether the estimate was far too low."""
        return (self.last_estimate_divergence or 0) > _DRIFT_WORTH_A_WARNING

    def warn_of_drift(self) -> None:
        _logger.warning(
            "Token estimate drift: the provider counted %s input tokens, %.1f times the bytes/4 estimate of %s",
            self.last_input_tokens,
            self.last_estimate_divergence,
            self.last_estimate_at_report,
        )
