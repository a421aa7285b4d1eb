"""What one server takes on, and each caller's share of that."""

from collections import Counter
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import asdict, dataclass

from perdure.ports.store import MAX_INBOX
from perdure.server.errors import over_limit
from perdure.types.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """A larger body is answered with 413, and one too many of anything else with 429."""

    max_body_bytes: int = 32 * 2**20
    max_body_values: int = 200_000  # in its JSON: each object, list, text and number
    max_queued: int = 100  # prompts and steering that wait in one session
    max_runs: int = 1_000  # sessions at work
    max_streams: int = 4_000  # open event streams, and requests that wait for a run

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value < 1:
                raise ConfigError(f"{name} must be a whole number above 0, not {value!r}")
        if self.max_queued > MAX_INBOX:
            raise ConfigError(f"max_queued must be at most {MAX_INBOX}, which is all that a session holds")


@dataclass(frozen=True)
class Requester:
    """The request that is being answered."""

    name: str | None  # None where a token makes everyone one caller, who has nobody to share with
    at_end: ExitStack


requester: ContextVar[Requester] = ContextVar("perdure_requester")


def require_place(limit: str, most: int, held: Counter[str | None], what: str) -> None:
    """A caller may take a place only while it holds fewer than are free, so that it cannot use up all of them."""
    free, name = most - held.total(), requester.get().name
    if free <= 0:
        raise over_limit(limit, f"There are already {held.total()} {what}")
    if name is not None and held[name] >= free:
        raise over_limit(limit, f"{name} already has {held[name]} {what}, which is one caller's share")


class Streams:
    def __init__(self, most: int) -> None:
        self._most = most
        self._held: Counter[str | None] = Counter()

    def take(self) -> None:
        """Hold a place until this request ends."""
        require_place("max_streams", self._most, self._held, "requests waiting for events or results")
        request = requester.get()
        self._held[request.name] += 1
        request.at_end.callback(self._give_back, request.name)

    def _give_back(self, name: str | None) -> None:
        self._held[name] -= 1
        if not self._held[name]:
            del self._held[name]
