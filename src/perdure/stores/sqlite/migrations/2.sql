-- The run that a session will work on next, and from when. Only outermost sessions are scheduled.
ALTER TABLE sessions ADD COLUMN due_ms INTEGER;
ALTER TABLE sessions ADD COLUMN due_program TEXT;
ALTER TABLE sessions ADD COLUMN due_run TEXT;
ALTER TABLE sessions ADD COLUMN claimed_until INTEGER NOT NULL DEFAULT 0;
CREATE INDEX sessions_by_due ON sessions (due_program, due_ms) WHERE parent IS NULL AND due_ms IS NOT NULL;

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
CREATE TABLE offers (token TEXT PRIMARY KEY, owner TEXT NOT NULL, programs TEXT NOT NULL) WITHOUT ROWID;

-- A process of format 1 can write no more, not even to let go, so it counts as crashed.
UPDATE sessions SET epoch = '' WHERE epoch IS NOT NULL;
