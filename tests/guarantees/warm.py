"""What a peer would otherwise import on its first run."""

from contextlib import suppress
from importlib import import_module

from perdure import tool

for name in ("pytest", "perdure.outputs", "perdure.stores.sqlite.store", "perdure.stores.postgres.store"):
    with suppress(ImportError):
        import_module(name)
import_module("tests.guarantees.shop")


@tool
def _example(text: str) -> None:
    """Has a docstring and a schema."""


assert _example.spec
