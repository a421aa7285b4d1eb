"""A model that runs on this machine, with no key and no server."""

from perdure.models.local.model import DEFAULT_MODEL, Local

__all__ = ["DEFAULT_MODEL", "Local"]
