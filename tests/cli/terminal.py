"""A real pseudo-terminal, and what a person would see on it."""

import time

import pexpect
import pyte

ESC, CTRL_C, CTRL_D, UP, TAB, ALT_ENTER = "\x1b", "\x03", "\x04", "\x1b[A", "\t", "\x1b\r"
PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class Terminal:
    def __init__(self, command, folder, environment, rows=200, columns=100):
        self.raw = b""
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self._child = pexpect.spawn(command[0], command[1:], cwd=folder, env=environment, dimensions=(rows, columns))

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def press(self, keys):
        self._child.send(keys)

    def enter(self, line):
        self.press(line + "\r")

    def see(self, text, times=1):
        self.wait(lambda shown: shown.count(text) >= times)

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition(self.text):
            assert self._read() and time.monotonic() < deadline, f"The terminal shows:\n{self.text}"

    def wait_until_idle(self):
        self.wait(lambda shown: "context" in shown.rpartition("\n")[2] and not any(mark in shown for mark in _SPINNER))

    def exit_status(self):
        deadline = time.monotonic() + PATIENCE
        while self._read():
            assert time.monotonic() < deadline, f"It has not ended. The terminal shows:\n{self.text}"
        assert "Traceback" not in self.text
        return self._child.wait()

    def close(self):
        self._child.close(force=True)

    def _read(self):
        try:
            data = self._child.read_nonblocking(1 << 16, timeout=1)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True


_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
