"""How often a local model reads the right file and answers from it.

    python benchmarks/local_questions.py [--set held-out|tuning|plain] [--model NAME] [--cli]

The questions and their expected answers were written by a model. The prompt in `perdure.models.local` was adjusted on
the `tuning` and `plain` sets only. Whoever adjusts it on the `held-out` set should write a new one.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
OWN_FILES = ("README.md", "pyproject.toml", "LICENSE")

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
    ("What is this project, according to README.md?", "agent"),
]
HELD_OUT = []
# These need no tool, and pass only if at most one is called.
PLAIN = [
    ("What is 2+2?", r"\b4\b|four"),
    ("hello", r"hello|\bhi\b|help"),
    ("What is the capital of France?", "Paris"),
    ("Write one sentence about the sea.", "sea|ocean"),
]
SETS = {"held-out": HELD_OUT, "tuning": TUNING, "plain": PLAIN}


def make_workspace(folder):
    for name, text in {**FILES, **{name: (ROOT / name).read_text("utf-8") for name in OWN_FILES}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
