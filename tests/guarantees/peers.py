"""Real second processes. They are forked from a server that has done the imports, so each starts in milliseconds."""

import asyncio
import multiprocessing
import os
import signal
import traceback

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.guarantees.warm"])
_pipe = None


def report(value=None):
    """In a peer: send a value to whoever started it."""
    _pipe.send(value)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class PeerFailure(Exception):
    pass


def _main(pipe, function, arguments):
    global _pipe
    _pipe = pipe
    try:
        result = function(*arguments)
        report(asyncio.run(result) if asyncio.iscoroutine(result) else result)
    except Exception:
        report(PeerFailure(traceback.format_exc()))


class Peer:
    """Runs a module's function, sync or async. Its reports, and then its result, come from `next`."""

    def __init__(self, function, *arguments):
        self._pipe, theirs = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_main, args=(theirs, function, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def _receive(self, seconds):
        if not self._pipe.poll(seconds):
            raise TimeoutError("The peer says nothing")
        if isinstance(value := self._pipe.recv(), PeerFailure):
            raise value
        return value

    async def next(self):
        return await asyncio.to_thread(self._receive, 60)

    async def killed(self):
        """Wait for it to die by SIGKILL. Raises what it raised, if anything."""
        try:
            while True:
                await self.next()
        except EOFError:
            await asyncio.to_thread(self._process.join)
        assert self._process.exitcode == -signal.SIGKILL, f"The peer ended with status {self._process.exitcode}"

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()
