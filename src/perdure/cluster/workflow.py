"""All that Temporal knows of a session: its id, and whether there may be work in it.

Running workflows are replayed against this code, so a change to the order of its commands needs `workflow.patched`.
"""

from dataclasses import dataclass, replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW, FIRST_SLICE, SLICE, WAKE = "perdure_session", "perdure_first_slice", "perdure_slice", "wake"
_LONGEST_SLICE = timedelta(days=365)  # it lasts as long as its last tool call
_MOST_EVENTS = 100  # in one run of the workflow, give or take a slice's signals
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=30))


@dataclass(frozen=True)
class Job:
    session_id: str
    heartbeat_seconds: float
    # The first slice is tried as a local activity of the worker that has claimed the session and started this. With
    # an eager start the server then has nothing to queue, which is most of its work.
    starts_locally: bool = False


@workflow.defn(name=WORKFLOW, sandboxed=False)
class SessionWorkflow:
    """Runs slices while there is work, and then ends. A paused or idle session has no workflow."""

    def __init__(self) -> None:
        self._is_woken = True

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._is_woken = True

    @workflow.run
    async def run(self, job: Job) -> None:
        if job.starts_locally:
            job, self._is_woken = replace(job, starts_locally=False), False
            has_more = await workflow.execute_local_activity(
                FIRST_SLICE, job.session_id, result_type=bool, start_to_close_timeout=_LONGEST_SLICE
            )
            self._is_woken |= has_more
        while self._is_woken:
            if workflow.info().get_current_history_length() > _MOST_EVENTS:
                workflow.continue_as_new(job)
            self._is_woken = False
            has_more = await workflow.execute_activity(
                SLICE,
                job.session_id,
                result_type=bool,
                start_to_close_timeout=_LONGEST_SLICE,
                heartbeat_timeout=timedelta(seconds=job.heartbeat_seconds),
                retry_policy=_RETRY,
            )
            self._is_woken |= has_more
