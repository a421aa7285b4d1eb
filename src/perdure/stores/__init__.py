"""Where journals are kept."""

from perdure.ports.store import Store
from perdure.stores.memory import MemoryStore
from perdure.types.errors import ConfigError

__all__ = ["Store"]


def open_store(url: str | None) -> Store:
    """The store that a URL names. Nothing is opened until it is first used."""
    if url is None or url in ("memory:", "sqlite://", "sqlite:///:memory:"):
        return MemoryStore()
    scheme, separator, rest = url.partition("://")
    if scheme == "sqlite" and rest.startswith("/") and rest != "/":
        from perdure.stores.sqlite.store import SqliteStore

        return SqliteStore(rest[1:])
    shown = f"{scheme}://…" if separator and "@" in rest else url  # it may hold a password
    raise ConfigError(
        f"{shown!r} is not a store URL. Use sqlite:///relative.db, sqlite:////absolute.db or postgresql://HOST/DATABASE"
    )
