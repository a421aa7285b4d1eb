"""A real store with a fault at a chosen write."""

from perdure import StoreError

WRITES = ("create", "post", "append")
LAST_RITES = ("release", "watch")  # a dead process's leases end too; the tests that kill show how


class Faulty:
    """After `fail_at(n)` the nth write from now fails. If it is `fatal`, so does all that follows, as in a crash."""

    def __init__(self, store):
        self._store = store
        self._countdown = None
        self.has_failed = self.is_dead = False

    def fail_at(self, write, *, is_written, is_fatal):
        self._countdown, self._is_written, self._is_fatal = write, is_written, is_fatal

    async def close(self):
        """The real store is left open, since connecting again for each crash would be slow."""

    def __getattr__(self, name):
        method = getattr(self._store, name)

        async def faulty(*arguments):
            if self.is_dead:
                raise StoreError("The process is dead")
            if name in WRITES and self._countdown is not None:
                self._countdown -= 1
                if self._countdown == 0:
                    self.has_failed, self.is_dead = True, self._is_fatal
                    if self._is_written:
                        await method(*arguments)
                    raise StoreError("The write failed")
            return await method(*arguments)

        return method if name in LAST_RITES else faulty
