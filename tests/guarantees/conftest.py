from tests.support.stores import any_store_url, sqlite_url, store_url

__all__ = ["any_store_url", "sqlite_url", "store_url"]
