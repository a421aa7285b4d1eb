"""How often a local model reads the right file and answers from it.

    python benchmarks/local_questions.py [--set held-out|tuning|plain|steps] [--model NAME] [--cli | --read-only]

The questions and their expected answers were written by a model. The prompt in `perdure.models.local` was adjusted on
the `tuning` and `plain` sets. Whoever adjusts it on the `held-out` set should write a new one.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
OWN_FILES = ("pyproject.toml", "LICENSE")

FILES = {
    "config.yaml": "server:\n  host: 0.0.0.0\n  port: 8443\n  workers: 6\nlogging:\n  level: warning\n",
    "notes.txt": "Team notes\n\nThe retro moved to Thursday.\nThe door code is 4471.\nPriya is on call until March.\n",
    "package.json": '{\n  "name": "tidepool",\n  "version": "3.14.2",\n  "scripts": {"test": "vitest run"},\n'
    '  "dependencies": {"express": "^4.19.0"}\n}\n',
    "data/staff.csv": "name,role,city\nAmara,engineer,Lagos\nJonas,designer,Oslo\nMei,manager,Taipei\n",
    "src/app/retry.py": '"""Retrying."""\n\nMAX_ATTEMPTS = 7\nDELAY_SECONDS = 0.5\n\n\ndef backoff(attempt):\n'
    "    return DELAY_SECONDS * 2**attempt\n",
    "Dockerfile": 'FROM node:22-alpine\nWORKDIR /srv/tidepool\nCOPY . .\nEXPOSE 3000\nCMD ["node", "main.js"]\n',
    "docs/deploy.md": "# Deploying\n\nReleases go out every Tuesday.\n\nTo roll back, run `make unship`.\n\n"
    "Production is in the eu-north-1 region.\n",
    ".env.example": "DATABASE_NAME=harbour\nCACHE_TTL=900\n",
    "CHANGELOG.md": "# Changes\n\n## 2.8.0\n\n- Add dark mode.\n\n## 2.7.1\n\n- Fix a crash on login.\n",
    "settings.ini": "[mail]\nsender = post@example.org\ntimeout = 45\n\n[ui]\ntheme = solarized\n",
    "todo.md": "- [x] Renew the domain\n- [ ] Call the plumber\n- [x] Pay rent\n",
    "go.mod": "module example.org/lantern\n\ngo 1.23\n\nrequire github.com/google/uuid v1.6.0\n",
    "invoices/march.csv": "client,due,amount\nAlder & Co,03-04,450\nBrightwell,03-11,1280\nCorvid,03-19,95\n",
    "Procfile": "web: bundle exec puma\nworker: bundle exec sidekiq\n",
    "recipes/focaccia.md": "# Focaccia\n\n500 g flour, 400 ml water, 10 g salt.\n\nRest overnight. Bake at 230 C "
    "for 22 minutes.\n",
    "logs/backup.log": "02:00:01 INFO starting\n02:00:09 INFO 1412 files\n02:03:40 ERROR disk quota exceeded\n"
    "02:03:40 INFO exit 1\n",
    "Cargo.toml": '[package]\nname = "skerry"\nversion = "0.4.1"\nauthors = ["Ingrid Vale"]\nedition = "2021"\n',
    "lib/hello.js": 'export function greet() {\n  return "Ahoy there";\n}\n\nexport const part = () => "Bye";\n',
    "compose.yml": "services:\n  db:\n    image: postgres:16.2\n  cache:\n    image: redis:7\n",
    "trip.txt": "Outbound: 2 June, 07:10, Leeds to Porto\nHotel: Casa Azul\nReturn: 9 June, 18:45, Porto to Leeds\n",
    "prefs.json": '{"autosave": true, "telemetry": false, "fontSize": 13}\n',
    "requirements.txt": "requests==2.32.3\nflask==3.0.3\ngunicorn==22.0.0\n",
    "schema.sql": "CREATE TABLE shipments (\n  id serial PRIMARY KEY,\n  weight numeric NOT NULL\n);\n",
    "site/index.html": "<html><head><title>Moth Watch</title></head><body><h1>Welcome</h1></body></html>\n",
    "minutes.md": "# Minutes\n\n- Leila drafts the budget.\n- Tomasz books the venue.\n- Owen orders badges.\n",
    "nginx.conf": "server {\n  listen 443 ssl;\n  server_name shop.example.net;\n  root /var/www/shop;\n}\n",
    "guest-info.txt": "Check-out is at 11.\nWifi network: Seaview\nWifi password: plum-otter-58\n",
    "paging.py": "def page(items, number=1, size=25):\n    return items[(number - 1) * size : number * size]\n",
    ".github/workflows/ci.yml": "on:\n  push:\n    branches: [trunk]\njobs:\n  test:\n    runs-on: ubuntu-latest\n",
    "handbook.md": "# Handbook\n\nThe week has 36 hours. Staff get 27 days of leave a year, and may carry 5 over.\n",
    "CODEOWNERS": "/docs/ @writers\n/billing/ @ledger-team\n",
    "scripts/backup.sh": "#!/bin/sh\nset -e\nrsync -a /srv/data /mnt/vault\n",
    "receipt.txt": "Tea 12.00\nPot 26.50\nTotal 38.50\n",
    "theme.css": "body { color: black; }\nbutton { background: teal; }\n",
    ".nvmrc": "20.11.1\n",
    "agenda.md": "# Planning\n\nFriday at 10, in the Kestrel room.\n\n1. Budget\n2. Hiring\n",
    "main.c": '#include <stdio.h>\n\nint main(void) {\n    puts("Good morning");\n}\n',
    "pom.xml": "<project>\n  <groupId>org.example</groupId>\n  <artifactId>weir</artifactId>\n</project>\n",
    "active.txt": "The active profile is in profiles/west.ini\n",
    "profiles/east.ini": "quota = 210\n",
    "profiles/west.ini": "quota = 640\n",
    "ticket.txt": "Printer jam on floor 2. Assigned to Amara.\n",
    "keys/locker-7.txt": "The combination is 5093.\n",
    "entry.py": "from limits import CEILING\n\nprint(CEILING)\n",
    "limits.py": "CEILING = 812\n",
}

# A question, and a pattern that a right answer matches.
TUNING = [
    ("What licence is this project under? See LICENSE", r"\bMIT\b"),
    ("What port does config.yaml set?", "8443"),
    ("Read notes.txt and tell me the door code.", "4471"),
    ("Which version is in package.json?", r"3\.14\.2"),
    ("According to data/staff.csv, which city does Jonas live in?", "Oslo"),
    ("What is MAX_ATTEMPTS in src/app/retry.py?", r"\b7\b|seven"),
    ("Which base image does the Dockerfile use?", "node:22-alpine"),
    ("How do I roll back? It's explained in docs/deploy.md", "make unship"),
    ("what's the cache ttl in .env.example", "900"),
    ("Look at CHANGELOG.md. What was added in 2.8.0?", "dark mode"),
    ("Find the theme in settings.ini", "solarized"),
    ("Who is on call, according to notes.txt?", "Priya"),
    ("Summarise todo.md", "plumber"),
    ("List the dependencies in package.json.", "express"),
    ("Which Python version does pyproject.toml require?", r"3\.11"),
    ("Which Go version does go.mod ask for?", r"1\.23"),
    ("In invoices/march.csv, how much does Brightwell owe?", "1,?280"),
    ("Which command does the worker run in the Procfile?", "sidekiq"),
    ("Tell me the oven temperature from recipes/focaccia.md", "230"),
    ("Why did the backup fail? Check logs/backup.log.", "quota"),
    ("who is the author in Cargo.toml", "Ingrid"),
    ("What does the function greet in lib/hello.js return?", "Ahoy"),
    ("Which postgres image is used in compose.yml?", r"16\.2"),
    ("Open trip.txt. When does the return flight leave?", "18:45|9 June"),
    ("Is telemetry enabled in prefs.json?", r"\bno\b|\bnot\b|disabled|false"),
    ("What version of flask is pinned in requirements.txt?", r"3\.0\.3"),
    ("schema.sql creates one table. What is it called?", "shipments"),
    ("What's the title of the page site/index.html?", "Moth Watch"),
    ("Per minutes.md, who will book the venue?", "Tomasz"),
    ("Which server name is configured in nginx.conf?", r"shop\.example\.net"),
    ("Give me the wifi password in guest-info.txt", "plum-otter-58"),
    ("What is the default value of size in paging.py?", r"\b25\b"),
    ("Which build backend does pyproject.toml use?", "hatchling"),
    ("On which branch does .github/workflows/ci.yml run?", "trunk"),
    ("How many days of leave do staff get, going by handbook.md?", r"\b27\b"),
]
HELD_OUT = [
    ("How many workers does config.yaml ask for?", r"\b6\b|six"),
    ("Which port does the Dockerfile expose?", "3000"),
    ("What is the test script in package.json?", "vitest"),
    ("Check data/staff.csv: what is Mei's role?", "manager"),
    ("In which region is production? See docs/deploy.md.", "eu-north-1"),
    ("Who is the mail sender in settings.ini?", "post@example"),
    ("Which task in todo.md is not done yet?", "plumber"),
    ("what's the name of the hotel in trip.txt", "Casa Azul"),
    ("Who maintains the billing folder, according to CODEOWNERS?", "ledger-team"),
    ("Where does scripts/backup.sh copy the files to?", "/mnt/vault"),
    ("What is the total on receipt.txt?", r"38\.50"),
    ("Which colour is the button in theme.css?", "teal"),
    ("Which Node version does .nvmrc pin?", r"20\.11"),
    ("Find the meeting room in agenda.md", "Kestrel"),
    ("What does main.c print?", "Good morning"),
    ("Tell me the database name that .env.example gives.", "harbour"),
    ("Which edition does Cargo.toml use?", "2021"),
    ("What is the artifactId in pom.xml?", "weir"),
    ("When is check-out? It's in guest-info.txt", r"\b11\b"),
    ("Which licence is in LICENSE?", r"\bMIT\b"),
]
# These need no tool, and pass only if at most one is called.
PLAIN = [
    ("What is 2+2?", r"\b4\b|four"),
    ("hello", r"hello|\bhi\b|help"),
    ("What is the capital of France?", "Paris"),
    ("Write one sentence about the sea.", "sea|ocean"),
]
# Four that take one call, and six in which a second call depends on what the first one found.
STEPS = [
    *HELD_OUT[:4],
    ("active.txt names a profile file. What quota does that file set?", "640"),
    ("Who is ticket.txt assigned to, and which city does data/staff.csv give for that person?", "Lagos"),
    ("The folder keys holds one file. Which combination is written in it?", "5093"),
    ("Which number does entry.py print? Follow its import.", "812"),
    ("Find the file whose name ends in .sql, and tell me which table it creates.", "shipments"),
    ("Read active.txt, then read the file that it mentions, and give me the number in it.", "640"),
]
SETS = {"held-out": HELD_OUT, "tuning": TUNING, "plain": PLAIN, "steps": STEPS}


def make_workspace(folder):
    for name, text in {**FILES, **{name: (ROOT / name).read_text("utf-8") for name in OWN_FILES}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def ask_in_process(question, folder, model, read_only=False):
    """Quicker, since the model is loaded once and has already read the tools' descriptions."""
    from perdure.cli.builtin import builtin_agent
    from perdure.events import to_json
    from perdure.models.resolve import resolve_model
    from perdure.workspace import workspace_tools

    async def events():
        agent = builtin_agent(resolve_model(model), str(folder), sandbox=False)
        if read_only:
            agent = agent.replace(tools=workspace_tools(folder, read_only=True))
        return [to_json(event) async for event in agent.stream(question)]

    return asyncio.run(events())


def ask_command_line(question, folder, model):
    command = [Path(sys.executable).with_name("perdure"), "run", question, "--json", "--model", model]
    command += ["--workspace", folder, "--store", f"sqlite:///{folder.parent}/sessions.db"]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def outcome(events):
    """The calls that the model asked for, and the text of its last reply."""
    replies = [event["data"]["message"]["parts"] for event in events if event["event_type"] == "model_replied"]
    calls = [f"{part['name']}{part['arguments']}" for parts in replies for part in parts if "arguments" in part]
    return calls, "".join(part.get("text", "") for parts in replies[-1:] for part in parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--set", choices=SETS, default="held-out")
    parser.add_argument("--model", default="local:")
    parser.add_argument("--cli", action="store_true", help="start `perdure run` for each question")
    parser.add_argument("--read-only", action="store_true", help="offer no tool that needs approval")
    options = parser.parse_args()
    ask, right = ask_command_line if options.cli else partial(ask_in_process, read_only=options.read_only), 0
    with tempfile.TemporaryDirectory() as temporary:
        make_workspace(folder := Path(temporary, "workspace"))
        for question, pattern in SETS[options.set]:
            start = time.monotonic()
            calls, answer = outcome(ask(question, folder, options.model))
            passed = bool(re.search(pattern, answer, re.I)) and (len(calls) <= 1 if options.set == "plain" else calls)
            right += bool(passed)
            verdict = f"{'right' if passed else 'WRONG'} {time.monotonic() - start:3.0f} s"
            print(verdict, question, *calls, repr(answer), sep="\n    ", flush=True)
    print(f"{right} of {len(SETS[options.set])} right")


if __name__ == "__main__":
    main()
