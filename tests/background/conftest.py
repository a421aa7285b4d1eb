from tests.flows.conftest import any_store_url, done, runtime, sqlite_url, store_url

__all__ = ["any_store_url", "done", "runtime", "sqlite_url", "store_url"]
