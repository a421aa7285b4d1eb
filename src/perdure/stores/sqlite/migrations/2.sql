-- The run that a session will work on next, and from when. Only outermost sessions are scheduled.
ALTER TABLE sessions ADD COLUMN due_ms INTEGER;
ALTER TABLE sessions ADD COLUMN due_program TEXT;
ALTER TABLE sessions ADD COLUMN due_run TEXT;
ALTER TABLE sessions ADD COLUMN claimed_until INTEGER NOT NULL DEFAULT 0;
-- Entries for the next commit, which the next owner makes after a crash.
ALTER TABLE sessions ADD COLUMN staged TEXT;
CREATE INDEX sessions_in_background ON sessions (status) WHERE parent IS NOT NULL AND due_run = 'background';
CREATE INDEX sessions_by_due ON sessions (due_program, due_ms)
    WHERE (parent IS NULL OR due_run = 'background') AND due_ms IS NOT NULL;

-- The run that an item asks for. One that may wake a parked run has only a time.
ALTER TABLE inbox ADD COLUMN due_ms INTEGER;
ALTER TABLE inbox ADD COLUMN due_program TEXT;
ALTER TABLE inbox ADD COLUMN due_run TEXT;
CREATE INDEX inbox_by_type ON inbox (session, type);
CREATE INDEX inbox_by_due ON inbox (session, due_ms) WHERE due_program IS NOT NULL;

CREATE TABLE reservations (
    session INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    token TEXT NOT NULL,
    owner TEXT NOT NULL,
    PRIMARY KEY (session, run_id)
) WITHOUT ROWID;
CREATE TABLE schedules (name TEXT PRIMARY KEY, plan TEXT NOT NULL, through_ms INTEGER NOT NULL, fired_ms INTEGER);
CREATE TABLE offers (token TEXT PRIMARY KEY, owner TEXT NOT NULL, programs TEXT NOT NULL) WITHOUT ROWID;

-- A process of format 1 can write no more, not even to let go, so it counts as crashed.
UPDATE sessions SET epoch = '' WHERE epoch IS NOT NULL;

-- The outermost session, for the others; and the metadata, as usage is recorded under it.
ALTER TABLE sessions ADD COLUMN root INTEGER;
ALTER TABLE sessions ADD COLUMN tags TEXT NOT NULL DEFAULT '{}';
CREATE INDEX sessions_by_root ON sessions (root) WHERE root IS NOT NULL;

ALTER TABLE sessions ADD COLUMN forked_from TEXT;

CREATE TABLE runs (
    n INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    is_outermost INTEGER NOT NULL,
    agent TEXT NOT NULL,
    status TEXT NOT NULL,
    started_ms INTEGER NOT NULL,
    changed_ms INTEGER NOT NULL,
    error TEXT,
    limit_name TEXT,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost REAL NOT NULL,
    unpriced INTEGER NOT NULL
);
CREATE INDEX runs_by_session ON runs (session);
CREATE INDEX runs_by_time ON runs (changed_ms) WHERE is_outermost;
CREATE INDEX runs_by_status ON runs (status, changed_ms) WHERE is_outermost;
CREATE TABLE unknown_calls (
    session INTEGER NOT NULL,
    call_id TEXT NOT NULL,
    name TEXT NOT NULL,
    seq INTEGER NOT NULL,
    run INTEGER NOT NULL,
    PRIMARY KEY (session, call_id)
) WITHOUT ROWID;

-- These two name no session, and outlive them.
CREATE TABLE requests (
    n INTEGER PRIMARY KEY,
    at_ms INTEGER NOT NULL,
    digest INTEGER NOT NULL,
    model TEXT NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost REAL,
    agent TEXT NOT NULL,
    tags TEXT NOT NULL
);
CREATE INDEX requests_by_time ON requests (at_ms);
CREATE TABLE usage_days (
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    day INTEGER NOT NULL,
    agent TEXT NOT NULL,
    model TEXT NOT NULL,
    requests INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost REAL NOT NULL,
    unpriced INTEGER NOT NULL,
    PRIMARY KEY (key, value, day, agent, model)
) WITHOUT ROWID;
