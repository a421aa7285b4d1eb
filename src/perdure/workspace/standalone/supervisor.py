"""Runs a command so that nothing it starts outlives it, a stop, or the process that asked for it.

Usage: supervisor.py OWNER_PID (command | launcher) PROGRAM [ARGUMENT ...]

When the command exits, the supervisor gets SIGTERM, or its owner is gone, all that remains gets TERM and then KILL.
A launcher, such as bwrap, gets no TERM, since its death would kill the real command before that could clean up.
"""

import os
import select
import signal
import sys
import time

GRACE_SECONDS = 1.0
_OWNER_CHECK_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of each orphaned descendant, so that one which leaves the process group is still found."""
    if sys.platform == "linux":
        try:
            import ctypes
        except ImportError:
            return
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[tuple[int, int]]:
    """The id and process group of each process below this one. Empty where there is no /proc."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                _, parent, group, _ = file.read().rpartition(b")")[2].split(maxsplit=3)
        except (OSError, ValueError):  # it has just ended
            continue
        children.setdefault(int(parent), []).append((int(name), int(group)))
    found = children.pop(os.getpid(), [])
    for pid, _group in found:
        found.extend(children.pop(pid, ()))
    return found


class ProcessTree:
    """A command, in a process group of its own, and everything it starts."""

    def __init__(self, command: list[str]) -> None:
        self.status: int | None = None
        restored = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these, and a child would inherit that
        self.leader = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=restored)

    def reap(self) -> bool:
        """Collect the dead, and say whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.leader:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def end(self, number: int, *, skip_leader: bool = False) -> None:
        """Signal everyone, and wait a while for them to go."""
        deadline = time.monotonic() + GRACE_SECONDS
        self._signal(number, skip_leader)
        while self._alive() and time.monotonic() < deadline:
            time.sleep(0.005)
            if number == signal.SIGKILL:  # one may have forked meanwhile
                self._signal(number, skip_leader)

    def _alive(self) -> bool:
        return self.reap() or _kill(-self.leader, 0)

    def _signal(self, number: int, skip_leader: bool) -> None:
        if not self._alive():
            return
        others = [pid for pid, group in descendants() if group != self.leader]
        for target in others if skip_leader else [-self.leader, *others]:
            _kill(target, number)


def _kill(target: int, number: int) -> bool:
    try:
        os.kill(target, number)
    except OSError:
        return False
    return True


def main(owner: int, kind: str, command: list[str]) -> int:
    stops: list[int] = []
    wakeups, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: stops.append(received))
    adopt_orphans()
    try:
        tree = ProcessTree(command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    # Leave the pipes to the command, so that the owner sees it when the command closes one.
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    # The parent's id is polled because a pipe from it would be held open by any process that it has forked.
    while tree.reap() and tree.status is None and not stops and os.getppid() == owner:
        if select.select([wakeups], [], [], _OWNER_CHECK_SECONDS)[0]:
            os.read(wakeups, 512)
    tree.end(signal.SIGTERM, skip_leader=kind == "launcher")
    tree.end(signal.SIGKILL)
    status = -signal.SIGKILL if tree.status is None else tree.status
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
