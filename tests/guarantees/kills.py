"""Workers that do the shop's jobs one after another, and are killed at random moments."""

import asyncio
import random
from collections import Counter
from itertools import count

from perdure import Runtime
from perdure.models import OpenAIChat
from tests.guarantees import claims, shop
from tests.guarantees.peers import Peer, report
from tests.guarantees.shop import Ledger, shop_agent, stubborn_model
from tests.support.chat_server import ChatServer

CALL_SECONDS = 0.004


class _ReportingLedger(Ledger):
    has_reported = False

    def add(self, *fields):
        super().add(*fields)
        if not self.has_reported:
            self.has_reported = True
            report()


JOBS = {"agent": shop, "workflow": claims}


async def _work(kind, url, model_url, folder, first, last):
    agent = shop_agent(OpenAIChat("model", base_url=model_url, api_key="dummy-key"), CALL_SECONDS)
    program = agent if kind == "agent" else claims.claim_workflow(CALL_SECONDS)
    async with Runtime(url) as runtime:
        for job in count(first) if last is None else range(first, last + 1):
            ledger = _ReportingLedger(folder / f"{job}.ledger")
            assert (await JOBS[kind].do_job(runtime, program, f"order-{job}", ledger)).status == "finished"
            (folder / f"{job}.done").touch()
    return "done"


async def kill_and_audit(url, folder, kills, seed, progress=lambda kills: None, kind="agent"):
    """Raises `AssertionError` if a guarantee is broken, and otherwise counts what happened."""
    chance, job, pace = random.Random(seed), 0, 0.1
    with ChatServer(stubborn_model) as server:
        for kill in range(1, kills + 1):
            worker, before = Peer(_work, kind, url, server.url, folder, job, None), job
            try:
                if chance.random() < 0.8:  # the other kills strike while it connects, takes the lease and recovers
                    await worker.next()
                await asyncio.sleep(chance.uniform(0, pace))
                worker.kill()
                await worker.killed()
            finally:
                worker.close()
            while (folder / f"{job}.done").exists():
                job += 1
            pace = pace * 0.8 if job > before else min(pace * 1.08, 2)  # about four kills a job, on any machine
            progress(kill)
        worker = Peer(_work, kind, url, server.url, folder, job, job)
        while await worker.next() != "done":
            pass
        worker.close()

    seen = Counter(jobs=job + 1)
    async with Runtime(url) as runtime:
        for one in range(job + 1):
            seen += await JOBS[kind].audit(runtime, f"order-{one}", Ledger(folder / f"{one}.ledger"))
    return seen
