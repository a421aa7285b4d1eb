"""A throwaway PostgreSQL server on a free loopback port."""

import atexit
import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.needs import missing

PASSWORD = "correct-horse"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def tethered(command):
    """The command, made to end with this process even if that is killed."""
    setpriv = shutil.which("setpriv")
    return [setpriv, "--pdeathsig", "QUIT", *command] if setpriv else command


def program(name):
    debian = max(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"), default=None)
    return debian or shutil.which(name) or missing("PostgreSQL is not installed; run scripts/install-services")


class Postgres:
    def __init__(self, fsync=False):
        initdb = program("initdb")
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="perdure-postgres-"))
        self._fsync = fsync
        self.process = None
        self._made = 0
        self._as = {"cwd": self.folder}
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # which the server refuses to be
            self._as |= {"user": "postgres", "group": "postgres", "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "postgres", "postgres")
        options = [
            "--username=perdure",
            "--pwfile=password",
            "--auth=md5",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        ]
        subprocess.run([initdb, *options, "data"], check=True, stdout=subprocess.DEVNULL, **self._as)
        self.start()

    def url(self, database):
        return f"postgresql://perdure:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self):
        import psycopg

        settings = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        settings |= {"fsync": self._fsync, "max_connections": 200}
        command = [program("postgres"), "-D", "data", *(f"--{name}={value}" for name, value in settings.items())]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(tethered(command), stderr=log, **self._as)
        while self.process.poll() is None:
            try:
                return self.sql("SELECT 1")
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start:\n{(self.folder / 'log').read_text()}")

    def stop(self):
        """With no checkpoint and no goodbye, as in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def sql(self, statement, database="postgres"):
        return sql(self.url(database), statement)

    def new_database(self):
        self._made += 1
        self.sql(f"CREATE DATABASE store_{self._made}")
        return self.url(f"store_{self._made}")

    def drop(self, url):
        self.sql(f"DROP DATABASE {url.partition('?')[0].rpartition('/')[2]} WITH (FORCE)")

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def sql(url, statement, values=None):
    """Run a statement in the database of a store URL."""
    import psycopg

    with psycopg.connect(url.partition("?")[0], autocommit=True, options="-c search_path=perdure") as db:
        cursor = db.execute(statement, values)
        return cursor.fetchall() if cursor.description else None


@functools.cache
def shared_server():
    """One for all the tests of this process. A test that stops a server starts its own."""
    server, pid = Postgres(), os.getpid()
    atexit.register(lambda: os.getpid() == pid and server.close())
    return server
