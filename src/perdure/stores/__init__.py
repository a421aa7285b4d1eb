"""Where journals are kept."""

import re

from perdure.ports.store import Store
from perdure.stores.memory import MemoryStore
from perdure.types.errors import ConfigError, missing_extra


def open_store(url: str | None) -> Store:
    """The store that a URL names. Nothing is opened until it is first used."""
    if url is None or url in ("memory:", "sqlite://", "sqlite:///:memory:"):
        return MemoryStore()
    scheme, _, rest = url.partition("://")
    if scheme == "sqlite" and rest.startswith("/") and rest != "/":
        from perdure.stores.sqlite.store import SqliteStore

        return SqliteStore(rest[1:])
    if url.startswith(("postgresql://", "postgres://")):
        try:
            from perdure.stores.postgres.store import PostgresStore
        except ImportError:
            raise missing_extra("postgres", "A PostgreSQL store") from None
        return PostgresStore(url)
    shown = re.split("(?<=://)|(?<==)|:(?=.*@)", url)[0] + "…" if re.search("[@=]", url) else url  # hides a password
    raise ConfigError(
        f"{shown!r} is not a store URL. Use sqlite:///relative.db, sqlite:////absolute.db or postgresql://HOST/DATABASE"
    )
