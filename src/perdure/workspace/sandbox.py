"""`SandboxBackend`: a folder on this machine, with commands confined by bubblewrap."""

import glob
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from perdure.types.errors import ConfigError
from perdure.workspace.local import LocalBackend

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Only what programs need in order to run: the rest of /etc may hold secrets.
_SETTINGS = (
    "alternatives", "ca-certificates", "crypto-policies", "fonts", "gai.conf", "group", "host.conf", "hosts", "java*",
    "ld.so.*", "localtime", "mime.types", "nsswitch.conf", "os-release", "passwd", "pki/ca-trust", "pki/tls/cert*",
    "protocols", "resolv.conf", "services", "ssl/cert*", "ssl/openssl.cnf", "timezone",
)  # fmt: skip
_INHERITED = re.compile(r"LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME")
_PROXY = re.compile(r"(http|https|all|no)_proxy", re.I)
_PROBE_SECONDS = 20


class SandboxBackend(LocalBackend):
    """Commands can write only to the folder, and see no home folder and, unless `network` is set, no network.

    They can read the system's programs, the running Python's, and the paths in `readable`.
    """

    sandboxed = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        network: bool = False,
        *,
        readable: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(folder, env=env)
        if not (bwrap := shutil.which("bwrap")):
            raise ConfigError(
                "The sandbox needs Linux and bubblewrap, and bwrap is not on PATH. Install it: apt install bubblewrap"
            )
        if isinstance(readable, str | os.PathLike):
            readable = [readable]
        self.network = network
        self._launcher = [
            os.path.abspath(bwrap),
            *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *(["--share-net"] if network else []),
            *self._mounts([os.path.abspath(os.path.expanduser(path)) for path in readable]),
            *("--chdir", str(self.root), "--"),
        ]
        self._require_working()

    def _mounts(self, readable: list[str]) -> list[str]:
        settings = [path for pattern in _SETTINGS for path in glob.glob(f"/etc/{pattern}")]
        prefixes = sorted({sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)})
        python = [os.path.join(prefix, part) for prefix in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
        python = [path for path in python if not any(Path(path).is_relative_to(top) for top in (*_SYSTEM, self.root))]
        options = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/tmp/home"]
        for path in (*_SYSTEM, *settings, *python):
            options += ["--ro-bind-try", path, path]
        for path in readable:
            options += ["--ro-bind", path, path]
        return [*options, "--bind", str(self.root), str(self.root), "--remount-ro", "/"]

    def _require_working(self) -> None:
        output = bytearray()
        deadline = time.monotonic() + _PROBE_SECONDS
        if self.run("true", output.extend, lambda: time.monotonic() > deadline) != 0:
            reason = output.decode(errors="replace").strip() or "bwrap failed"
            raise ConfigError(
                f"The sandbox cannot start: {reason}. bubblewrap needs user namespaces, which some containers and "
                "AppArmor profiles forbid."
            )

    def _command_line(self, command: str) -> list[str]:
        return [*self._launcher, *super()._command_line(command)]

    def _environment(self) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if _INHERITED.fullmatch(name) or (self.network and _PROXY.fullmatch(name))
        }
        path = f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(sys.executable)}"
        return {**inherited, "PATH": path, "HOME": "/tmp/home", **self._env}
