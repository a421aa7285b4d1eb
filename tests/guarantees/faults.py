"""A real store with a fault at a chosen moment."""

from perdure import StoreError

WRITES = ("create", "post", "save_staged", "append")
READS = ("info", "read", "tail", "find", "acquire")
_LAST_RITES = ("release", "watch")  # a dead process's leases end too; the tests that kill show how


class Faulty:
    def __init__(self, store):
        self._store = store
        self._among = ()
        self.has_failed = self.is_dead = False

    def at(self, number, fault, among=WRITES):
        """Await `fault(operation)` in place of the operation with this number, counting from now."""
        self._countdown, self._fault, self._among = number, fault, among

    def fail_at(self, number, *, is_written, is_fatal, among=WRITES):
        """If it `is_fatal`, all that follows fails too, as in a crash."""

        async def fail(operation):
            self.is_dead = is_fatal
            if is_written:
                await operation()
            raise StoreError("The operation failed")

        self.at(number, fail, among)

    async def close(self):
        """The real store is left open, since connecting again for each crash would be slow."""

    def __getattr__(self, name):
        method = getattr(self._store, name)

        async def faulty(*arguments):
            if self.is_dead:
                raise StoreError("The process is dead")
            if name in self._among:
                self._countdown -= 1
                if self._countdown == 0:
                    self.has_failed = True
                    return await self._fault(lambda: method(*arguments))
            return await method(*arguments)

        return method if name in _LAST_RITES else faulty
