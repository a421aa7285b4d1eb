"""Running sessions on a fleet: Temporal schedules, and PostgreSQL remembers."""

from importlib.util import find_spec

from perdure.types.errors import missing_extra

if not (find_spec("temporalio") and find_spec("psycopg")):
    raise missing_extra("cluster", "A cluster")

from perdure.cluster.settings import ClusterError, Temporal
from perdure.cluster.worker import Worker

__all__ = ["ClusterError", "Temporal", "Worker"]
