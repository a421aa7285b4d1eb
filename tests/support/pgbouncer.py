"""A throwaway PgBouncer in front of a store's database."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.needs import missing
from tests.support.postgres import PASSWORD, free_port, tethered


@contextmanager
def pgbouncer(url, mode):
    """Gives the URL by which the same store is reached through it."""
    import psycopg

    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    program = program or missing("PgBouncer is not installed; run scripts/install-services")
    port, server = free_port(), urlsplit(url).port
    pooled = url.replace(f":{server}/", f":{port}/")
    user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}  # it refuses to be root
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text(f'"perdure" "{PASSWORD}"\n')
        Path(folder, "settings").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_file = users\n"
            f"pool_mode = {mode}\ndefault_pool_size = {4 if mode == 'transaction' else 40}\n"
        )
        with subprocess.Popen(tethered([program, "--quiet", "settings"]), cwd=folder, **user) as process:
            try:
                while process.poll() is None:
                    try:
                        psycopg.connect(pooled.partition("?")[0]).close()
                        break
                    except psycopg.OperationalError:
                        time.sleep(0.05)
                assert process.poll() is None, "PgBouncer did not start"
                yield pooled
            finally:
                process.terminate()
