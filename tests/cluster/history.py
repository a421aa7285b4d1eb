from temporalio.client import Client, WorkflowExecutionStatus

from tests.support.postgres import sql


def workflow_id(store_url, agent, session_id):
    return f"perdure/{sql(store_url, 'SELECT id FROM store')[0][0]}/{agent}/{session_id}"


async def has_ended(address, workflow):
    handle = (await Client.connect(address)).get_workflow_handle(workflow)
    return (await handle.describe()).status == WorkflowExecutionStatus.COMPLETED


async def histories(address, workflow):
    """The events of the workflow's latest run, and of each that it was continued from."""
    client, run_id, runs = await Client.connect(address), None, []
    while run_id != "":
        runs.append(events := (await client.get_workflow_handle(workflow, run_id=run_id).fetch_history()).events)
        run_id = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return runs


def as_bytes(runs):
    return b"".join(event.SerializeToString() for events in runs for event in events)
