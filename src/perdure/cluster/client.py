"""Talking to Temporal."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from temporalio import runtime
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowHandle
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RetryConfig, RPCError, RPCStatusCode

from perdure.cluster.settings import ClusterError, Temporal, connection_options
from perdure.cluster.workflow import WAKE, WORKFLOW, Job
from perdure.stores.postgres.store import PostgresStore

T = TypeVar("T")
_RPC_TIMEOUT = timedelta(seconds=10)
_MOST_REQUESTS = 32  # at once, so that a burst waits here and does not time out there
_LONGEST_NAME = 200  # bytes; Temporal's SQL schemas stop at 255
_Code = RPCStatusCode
_LASTING = (_Code.NOT_FOUND, _Code.INVALID_ARGUMENT, _Code.PERMISSION_DENIED, _Code.UNAUTHENTICATED)


@cache
def _sdk_runtime(_pid: int) -> runtime.Runtime:
    """One for each process, since its threads do not survive a fork."""
    forwarding = runtime.LogForwardingConfig(logging.getLogger("perdure.temporal"))
    logs = runtime.LoggingConfig(runtime.TelemetryFilter("WARN", "ERROR"), forwarding)
    return runtime.Runtime(telemetry=runtime.TelemetryConfig(logging=logs), worker_heartbeat_interval=None)


def _fitted(name: str) -> str:
    data = name.encode()
    if len(data) <= _LONGEST_NAME:
        return name
    return data[: _LONGEST_NAME - 32].decode(errors="ignore") + hashlib.sha256(data).hexdigest()[:32]


def _reason(error: BaseException) -> str:
    """The SDK's connection errors are nested Rust values, whose innermost text says the most."""
    if fault := re.search(r"InvalidCertificate\((\w+)", str(error)):
        return f"its certificate is not trusted ({fault[1]})"
    if "InvalidContentType" in str(error):
        return "it does not speak TLS"
    quoted = re.findall(r'"([^"]+)"', str(error)) if isinstance(error, RuntimeError) else []
    return (quoted[-1] if quoted else str(error)).partition(": https://")[0].rstrip(".") or "no answer"


class TemporalClient:
    """Belongs to one event loop."""

    def __init__(self, settings: Temporal, store: PostgresStore) -> None:
        self.settings = settings
        self._store = store
        self._client: Client | None = None
        self._connecting: asyncio.Task[Client] | None = None
        self._requests = asyncio.Semaphore(_MOST_REQUESTS)

    async def connected(self) -> Client:
        if self._client is None:
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
            self._client = await asyncio.shield(self._connecting)
        return self._client

    async def _connect(self) -> Client:
        settings = self.settings
        try:
            async with asyncio.timeout(_RPC_TIMEOUT.total_seconds()):
                client = await Client.connect(
                    settings.address,
                    **connection_options(settings),
                    retry_config=RetryConfig(max_interval_millis=1000, max_retries=3),
                    runtime=_sdk_runtime(os.getpid()),
                )
                await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=settings.namespace))
        except (RuntimeError, RPCError, TimeoutError) as error:
            raise self._explain(error) from None
        return client

    def _explain(self, error: BaseException) -> ClusterError:
        is_refusal = isinstance(error, RPCError) and error.status in _LASTING
        problem = "refuses the request" if is_refusal else "cannot be reached"
        remedy = "Check the namespace and the credentials" if is_refusal else "Check the address, TLS and the server"
        return ClusterError(f"Temporal at {self.settings.address} {problem}: {_reason(error)}. {remedy}.")

    async def _ask(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """A server that has been reached before is waited for as long as the database would be."""
        client, deadline = await self.connected(), None
        async with self._requests:
            while True:
                try:
                    return await request(client)
                except RPCError as error:
                    deadline = deadline or time.monotonic() + self._store.address.wait_seconds
                    if error.status in _LASTING or time.monotonic() > deadline:
                        raise self._explain(error) from None
                await asyncio.sleep(0.5)

    async def queue_of(self, agent: str) -> str:
        """One for each agent and store, so that a session goes only to a worker that can run it."""
        return _fitted(f"{self.settings.task_queue}/{await self._store.identity()}/{agent}")

    async def hand_over(self, session_id: str, agent: str) -> WorkflowHandle[Any, Any]:
        """Have a workflow for the session. One that is there already must look again."""
        queue = await self.queue_of(agent)
        job = Job(session_id, self._store.address.lease_seconds, starts_locally=True)
        options: dict[str, Any] = {
            "id": _fitted(f"{queue}/{session_id}"),
            "task_queue": queue,
            "task_timeout": timedelta(seconds=job.heartbeat_seconds),  # which stands for a local activity's heartbeat
            "rpc_timeout": _RPC_TIMEOUT,
        }

        async def start(client: Client) -> WorkflowHandle[Any, Any]:
            try:
                return await client.start_workflow(WORKFLOW, job, request_eager_start=True, **options)
            except WorkflowAlreadyStartedError:
                return await client.start_workflow(WORKFLOW, job, start_signal=WAKE, **options)

        return await self._ask(start)

    async def has_worker(self, agent: str) -> bool:
        request = DescribeTaskQueueRequest(
            namespace=self.settings.namespace,
            task_queue=TaskQueue(name=await self.queue_of(agent)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,  # which even a full worker polls
        )
        answer = await self._ask(
            lambda client: client.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)
        )
        return bool(answer.pollers) and agent in await self._store.offered()  # Temporal remembers one for minutes
