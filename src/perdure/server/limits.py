"""What one server takes on."""

from dataclasses import asdict, dataclass

from perdure.ports.store import MAX_INBOX
from perdure.types.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """A larger body is answered with 413, and one too many of anything else with 429."""

    max_body_bytes: int = 32 * 2**20
    max_queued: int = 100  # prompts and steering that wait in one session
    max_runs: int = 1_000  # sessions at work
    max_streams: int = 4_000  # open event streams, and requests that wait for a run

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value < 1:
                raise ConfigError(f"{name} must be a whole number above 0, not {value!r}")
        if self.max_queued > MAX_INBOX:
            raise ConfigError(f"max_queued must be at most {MAX_INBOX}, which is all that a session holds")
