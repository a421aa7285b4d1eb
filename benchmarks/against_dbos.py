"""Workflows beside DBOS's, on SQLite and PostgreSQL: python -m benchmarks.against_dbos PYTHON_WITH_DBOS"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from tests.support.postgres import Postgres

SAMPLE = Path(__file__).parent / "frameworks/flows.py"
WORKLOADS = ["steps", "jobs", "wake", "parked"]


def sample(python: str, library: str, workload: str, server: Postgres | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        url = server.new_database() if server else f"sqlite:///{folder}/store.db"
        done = subprocess.run([python, SAMPLE, library, workload, url], capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise SystemExit(f"{library} failed at {workload}: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dbos", nargs="?", help="a Python that has DBOS; without it, only perdure is measured")
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "postgresql"], default=["sqlite", "postgresql"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    pythons = {"perdure": sys.executable} | ({"dbos": options.dbos} if options.dbos else {})

    print("| Store | Figure | perdure | DBOS | DBOS over perdure |\n|---|---|---|---|---|")
    for store in options.stores:
        with Postgres(fsync=True) if store == "postgresql" else nullcontext() as server:
            for workload in options.workloads:
                figures = defaultdict(lambda: defaultdict(list))
                for library, python in [*pythons.items()] * options.repeat:  # interleaved, so noise hits both alike
                    for name, value in sample(python, library, workload, server).items():
                        figures[name][library].append(value)
                for name, found in figures.items():
                    ours, theirs = median(found["perdure"]), median(found["dbos"] or [0])
                    ratio = f"{theirs / ours:.1f}" if ours else "none at all"
                    print(f"| {store} | {name} | {ours:.3g} | {theirs:.3g} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
