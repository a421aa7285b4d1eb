CREATE TABLE sessions (
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    agent TEXT NOT NULL,
    status TEXT NOT NULL,
    metadata TEXT NOT NULL,
    parent TEXT,
    head INTEGER NOT NULL,
    total_tokens INTEGER NOT NULL,
    created_ms INTEGER NOT NULL,
    updated_ms INTEGER NOT NULL,
    inbox_version INTEGER NOT NULL DEFAULT 0,
    epoch TEXT
);
CREATE INDEX sessions_by_parent ON sessions (parent);
CREATE INDEX sessions_by_status ON sessions (parent, status);
CREATE TABLE labels (
    label TEXT NOT NULL,
    session INTEGER NOT NULL,
    PRIMARY KEY (label, session)
) WITHOUT ROWID;
CREATE INDEX labels_by_session ON labels (session);
CREATE TABLE entries (
    session INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    key TEXT,
    body TEXT NOT NULL,
    UNIQUE (session, seq)
);
CREATE UNIQUE INDEX entries_by_key ON entries (session, key) WHERE key IS NOT NULL;
CREATE TABLE inbox (
    n INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    key TEXT NOT NULL,
    type TEXT NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (session, key)
);
CREATE TABLE snapshots (session INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE media (hash TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE media_uses (
    session INTEGER NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (session, hash)
) WITHOUT ROWID;
CREATE INDEX media_uses_by_hash ON media_uses (hash);
