"""Where the cluster is."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from temporalio.envconfig import ClientConfigProfile, ClientConfigTLS
from temporalio.service import TLSConfig

from perdure.ports.store import Store
from perdure.stores.postgres.store import PostgresStore
from perdure.types.errors import AgentError, ConfigError
from perdure.types.settings import require_number
from perdure.types.text import require_name


class ClusterError(AgentError):
    """Temporal cannot be used, or no worker has the agent. What was sent is stored all the same."""


@dataclass(frozen=True)
class Temporal:
    """A Temporal server. Workers and senders must agree on the namespace and the task queue.

    Args:
        address: `HOST:PORT`.
        tls: Use TLS with the system's roots. Any other `tls_` setting, or an API key, turns it on too.
        tls_ca: A PEM file, or its bytes, with the roots to trust in their place.
        tls_cert: A PEM file with a client certificate, whose key is in `tls_key`.
        tls_server_name: The name on the server's certificate, if it is not the host.
        patience: Seconds that a sender waits for a first worker with its agent.
    """

    address: str
    _: KW_ONLY
    namespace: str = "default"
    task_queue: str = "perdure"
    tls: bool = False
    tls_ca: str | os.PathLike[str] | bytes | None = None
    tls_cert: str | os.PathLike[str] | bytes | None = None
    tls_key: str | os.PathLike[str] | bytes | None = field(default=None, repr=False)
    tls_server_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    patience: float = 15

    def __post_init__(self) -> None:
        if not (isinstance(self.address, str) and re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", self.address)):
            raise ConfigError("Temporal's address is HOST:PORT, such as localhost:7233, with no scheme")
        require_name(self.namespace, "A namespace")
        require_name(self.task_queue, "A task queue")
        require_number("patience", self.patience)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ConfigError("A client certificate needs both tls_cert and tls_key")


@dataclass(frozen=True, kw_only=True)
class _FromEnvironment(Temporal):
    """With what only the environment can say."""

    is_tls_off: bool  # even with an API key
    metadata: Mapping[str, str] = field(repr=False, hash=False)


def settings_of(given: str | Temporal) -> Temporal:
    """A bare address takes its other settings from the environment, as Temporal's own programs read it."""
    if isinstance(given, Temporal):
        return given
    variables = {name: value for name, value in os.environ.items() if value}
    # The default profile may be another server's, and its key must not go to this one.
    names_a_file = variables.keys() & {"TEMPORAL_PROFILE", "TEMPORAL_CONFIG_FILE"}
    try:
        profile = ClientConfigProfile.load(disable_file=not names_a_file, override_env_vars=variables)
    except Exception as error:  # the SDK does not export its class
        raise ConfigError(f"Temporal's variables or profile cannot be read: {str(error).splitlines()[0]}") from None
    tls = profile.tls or ClientConfigTLS()
    ca, cert, key = (
        source.encode() if isinstance(source, str) else source  # which is the PEM itself, and not a path
        for source in (tls.server_root_ca_cert, tls.client_cert, tls.client_private_key)
    )
    return _FromEnvironment(
        given,
        namespace=profile.namespace or "default",
        task_queue=variables.get("TEMPORAL_TASK_QUEUE", "perdure"),
        tls=profile.tls is not None and not tls.disabled,
        tls_ca=ca,
        tls_cert=cert,
        tls_key=key,
        tls_server_name=tls.server_name,
        api_key=profile.api_key,
        is_tls_off=bool(tls.disabled),
        metadata=profile.grpc_meta,
    )


def connection_options(settings: Temporal) -> dict[str, Any]:
    """The keywords for the SDK's `Client.connect`."""
    metadata = settings.metadata if isinstance(settings, _FromEnvironment) else {}
    return {
        "namespace": settings.namespace,
        "api_key": settings.api_key,
        "tls": _tls(settings),
        "rpc_metadata": metadata,
    }


def _tls(settings: Temporal) -> TLSConfig | bool:
    sources = (settings.tls_ca, settings.tls_cert, settings.tls_key)
    if not (settings.tls_server_name or any(sources)):
        is_off = isinstance(settings, _FromEnvironment) and settings.is_tls_off
        return settings.tls or (settings.api_key is not None and not is_off)
    try:
        ca, cert, key = (one if isinstance(one, bytes) else Path(one).read_bytes() if one else None for one in sources)
    except OSError as error:
        raise ConfigError(f"The TLS file {error.filename} cannot be read: {error.strerror}") from None
    return TLSConfig(ca, settings.tls_server_name, cert, key)


def shared(store: Store) -> PostgresStore:
    if not isinstance(store, PostgresStore):
        raise ConfigError(
            "A cluster needs a store that every machine can reach: give postgresql://HOST/DATABASE, "
            "since SQLite and memory belong to one machine"
        )
    return store
