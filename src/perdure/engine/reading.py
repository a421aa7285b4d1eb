"""Reading one run back from the journal."""

from collections.abc import AsyncIterator

from perdure.engine.driver import Driver
from perdure.engine.log import entries_of
from perdure.engine.tickets import RunTicket
from perdure.journal.entries import Entry, RunStarted, run_key
from perdure.journal.report import Report


async def entries_of_run(driver: Driver, run_id: str, last: int) -> AsyncIterator[tuple[int, Entry]]:
    store, run = driver.host.store, driver.log.state.run
    first = run.start if run and run.id == run_id else (await store.find(driver.id, run_key(run_id)) or (None,))[0]
    if first is None:
        return
    async for seq, entry in entries_of(store, driver.id, first, last):
        if type(entry) is RunStarted and seq != first:
            return
        yield seq, entry


async def report_of(driver: Driver, ticket: RunTicket) -> Report:
    report = Report()
    async for _, entry in entries_of_run(driver, ticket.run_id, ticket.last):
        report.add(entry)
    return report
