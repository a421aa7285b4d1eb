"""A store URL, taken apart. No message here quotes it, since it may hold a password."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from perdure.types.errors import ConfigError

_OWN = {"lease_seconds": (10, 0.5), "wait_seconds": (120, 0), "pool_size": (8, 1)}  # the default, and the least
# Without these, a peer that vanishes without closing the connection goes unnoticed for many minutes.
_LIBPQ_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
    "fallback_application_name": "perdure",
}
_MALFORMED = (
    "The PostgreSQL URL is malformed, or has an unknown parameter. "
    "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any @ / ? or % in the password percent-encoded."
)


@dataclass(frozen=True)
class Address:
    parameters: dict[str, Any] = field(repr=False)  # libpq's
    lease_seconds: float
    wait_seconds: float  # for a database that has gone away
    pool_size: int

    def __str__(self) -> str:
        host, port, database = (self.parameters.get(name, "") for name in ("host", "port", "dbname"))
        return f"postgresql://{host}{port and f':{port}'}/{database}"


def parse(url: str) -> Address:
    path_starts = max(url.find("/", url.index("://") + 3), 0)  # a ? before it may be part of the password
    query = url[path_starts:].partition("?")[2]
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    given = {name: value for name, _, value in pairs if name in _OWN}
    rest = "&".join("".join(pair) for pair in pairs if pair[0] not in _OWN)
    try:
        parameters = conninfo_to_dict(url.removesuffix(query) + rest)
    except (psycopg.Error, UnicodeError):
        parameters = None
    # A stray @ or / in a password makes the rest of it a host, a port or a database, which messages do name.
    if parameters is None or "@" in f"{parameters.get('host')}{parameters.get('dbname')}":
        raise ConfigError(_MALFORMED)
    if not re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
        raise ConfigError(_MALFORMED)
    lease, wait, pool = (_number(name, given.get(name)) for name in _OWN)
    return Address(_LIBPQ_DEFAULTS | parameters | {"client_encoding": "UTF8"}, lease, wait, int(pool))


def _number(name: str, text: str | None) -> float:
    default, least = _OWN[name]
    try:
        value = default if text is None else float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= 86_400:
        raise ConfigError(f"{name} in the PostgreSQL URL must be a number from {least} to 86400")
    return value
