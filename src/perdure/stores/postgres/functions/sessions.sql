-- Each write is one call, so it takes one round trip and a client that freezes holds no lock.
-- Each may be sent twice, and then answers as it did the first time. Arguments start with an underscore.

-- Every write starts here, with the format that its sender writes.
CREATE OR REPLACE FUNCTION perdure.begin_write(_format integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _stored integer;
BEGIN
    SELECT format INTO _stored FROM perdure.store;
    IF _stored > _format THEN
        RAISE 'it has the newer format %; this perdure reads %. Upgrade it', _stored, _format;
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN SET LOCAL synchronous_commit = on; END IF;
END $$;

-- For a write that the server may forget in a crash, at no cost to any guarantee. The next commit syncs it.
CREATE OR REPLACE FUNCTION perdure.begin_unsynced_write(_format integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM perdure.begin_write(_format);
    SET LOCAL synchronous_commit = off;
END $$;

CREATE OR REPLACE FUNCTION perdure.was_done(_request text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM perdure.receipts WHERE request = _request)
$$;

CREATE OR REPLACE FUNCTION perdure.lock_session(_format integer, _id text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM perdure.begin_write(_format);
    RETURN (SELECT n FROM perdure.sessions WHERE id = _id FOR NO KEY UPDATE);
END $$;

CREATE OR REPLACE FUNCTION perdure.add_media(_n bigint, _hashes text[], _files bytea[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _hashes IS NOT NULL THEN
        -- The table lock that this takes keeps delete_session from removing a file that it finds already there.
        INSERT INTO perdure.media SELECT * FROM unnest(_hashes, _files) ORDER BY 1 ON CONFLICT DO NOTHING;
        INSERT INTO perdure.media_uses SELECT _n, unnest(_hashes) ON CONFLICT DO NOTHING;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION perdure.create_session(
    _format integer, _request text, _id text, _agent text, _status text, _metadata text, _parent text,
    _forked_from text, _total_tokens bigint, _created_ms bigint, _updated_ms bigint, _labels text[], _tags text,
    _changes text, _due_ms bigint, _due_program text, _due_run text, _keys text[], _bodies text[], _inbox_keys text[],
    _inbox_types text[], _inbox_bodies text[], _inbox_due_ms bigint[], _inbox_programs text[], _inbox_runs text[],
    _hashes text[], _files bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _n bigint;
BEGIN
    PERFORM perdure.begin_write(_format);
    INSERT INTO perdure.sessions (
        id, agent, status, metadata, parent, head, total_tokens, created_ms, updated_ms, due_ms, due_program, due_run,
        tags, root, forked_from
    ) VALUES (
        _id, _agent, _status, _metadata, _parent, coalesce(cardinality(_bodies), 0), _total_tokens, _created_ms,
        _updated_ms, _due_ms, _due_program, _due_run, _tags::jsonb,
        (SELECT coalesce(root, n) FROM perdure.sessions WHERE id = _parent), _forked_from
    ) ON CONFLICT (id) DO NOTHING RETURNING n INTO _n;
    IF _n IS NULL THEN
        RETURN perdure.was_done(_request);
    END IF;
    IF _labels IS NOT NULL THEN INSERT INTO perdure.labels SELECT unnest(_labels), _n; END IF;
    IF _bodies IS NOT NULL THEN
        INSERT INTO perdure.entries
        SELECT _n, i, key, body FROM unnest(_keys, _bodies) WITH ORDINALITY AS e (key, body, i);
    END IF;
    IF _changes IS NOT NULL THEN PERFORM perdure.record_runs(_n, _changes::jsonb, true); END IF;
    IF _inbox_keys IS NOT NULL THEN
        INSERT INTO perdure.inbox (session, key, type, body, due_ms, due_program, due_run)
        SELECT _n, * FROM unnest(_inbox_keys, _inbox_types, _inbox_bodies, _inbox_due_ms, _inbox_programs, _inbox_runs);
    END IF;
    PERFORM perdure.add_media(_n, _hashes, _files);
    INSERT INTO perdure.receipts VALUES (_request) ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION perdure.set_metadata(_format integer, _id text, _metadata text, _tags text, _labels text[])
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_format, _id);
BEGIN
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    UPDATE perdure.sessions SET metadata = _metadata, tags = _tags::jsonb WHERE n = _n;
    DELETE FROM perdure.labels WHERE session = _n;
    INSERT INTO perdure.labels SELECT unnest(_labels), _n;
    RETURN 'done';
END $$;

CREATE OR REPLACE FUNCTION perdure.delete_sessions(_format integer, _request text, _ids text[])
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _found bigint := (SELECT count(perdure.lock_session(_format, id)) FROM unnest(_ids) AS id);
    _family bigint[];
    _hashes text[];
BEGIN
    IF perdure.was_done(_request) THEN RETURN 'done'; END IF;
    IF _found = 0 THEN RETURN 'missing'; END IF;
    WITH RECURSIVE family AS (
        SELECT n, id FROM perdure.sessions WHERE id = ANY (_ids)
        UNION SELECT child.n, child.id FROM perdure.sessions child JOIN family ON child.parent = family.id
    ) SELECT array_agg(n) INTO _family FROM family;
    PERFORM FROM perdure.sessions WHERE n = ANY (_family) FOR UPDATE;
    SELECT array_agg(hash) INTO _hashes FROM perdure.media_uses WHERE session = ANY (_family);
    DELETE FROM perdure.sessions WHERE n = ANY (_family);
    IF _hashes IS NOT NULL THEN
        LOCK TABLE perdure.media IN SHARE ROW EXCLUSIVE MODE;
        DELETE FROM perdure.media
        WHERE hash = ANY (_hashes) AND NOT EXISTS (SELECT FROM perdure.media_uses uses WHERE uses.hash = media.hash);
    END IF;
    INSERT INTO perdure.receipts VALUES (_request);
    RETURN 'done';
END $$;

CREATE OR REPLACE FUNCTION perdure.is_active(_status text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT _status IN ('running', 'paused', 'waiting')
$$;

-- Count a change in an inbox, and apply it to the session's due. `_wake_ms` is from an item that may wake a parked run.
CREATE OR REPLACE FUNCTION perdure.inbox_changed(_n bigint, _changes integer, _wake_ms bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE perdure.sessions
    SET inbox_version = inbox_version + _changes, (due_ms, due_program, due_run) = (
        SELECT due_ms, due_program, due_run FROM perdure.inbox
        WHERE session = _n AND due_program IS NOT NULL ORDER BY due_ms, n LIMIT 1
    ) WHERE n = _n AND NOT perdure.is_active(status);
    IF NOT FOUND THEN
        UPDATE perdure.sessions
        SET inbox_version = inbox_version + _changes,
            due_ms = CASE WHEN due_program IS NOT NULL THEN least(due_ms, _wake_ms) END
        WHERE n = _n;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION perdure.post(
    _format integer, _request text, _id text, _key text, _type text, _body text, _due_ms bigint, _due_program text,
    _due_run text, _room integer, _reserved_run text, _token text, _owner text, _lease interval, _hashes text[],
    _files bytea[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_format, _id);
BEGIN
    IF perdure.was_done(_request) THEN RETURN 'done'; END IF;
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    IF EXISTS (SELECT FROM perdure.inbox WHERE session = _n AND key = _key)
        OR EXISTS (SELECT FROM perdure.entries WHERE session = _n AND key = _key) THEN RETURN 'unchanged'; END IF;
    IF (SELECT count(*) FROM perdure.inbox WHERE session = _n AND type = _type) >= _room THEN RETURN 'full'; END IF;
    INSERT INTO perdure.inbox (session, key, type, body, due_ms, due_program, due_run)
    VALUES (_n, _key, _type, _body, _due_ms, _due_program, _due_run);
    PERFORM perdure.add_media(_n, _hashes, _files);
    PERFORM perdure.inbox_changed(_n, 1, CASE WHEN _due_program IS NULL THEN _due_ms END);
    IF _token IS NOT NULL THEN PERFORM perdure.reserve_in(_n, _reserved_run, _token, _owner, _lease); END IF;
    INSERT INTO perdure.receipts VALUES (_request);
    RETURN 'done';
END $$;

CREATE OR REPLACE FUNCTION perdure.withdraw(_format integer, _request text, _id text, _key text)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_format, _id);
    item record;
BEGIN
    IF perdure.was_done(_request) THEN RETURN 'done'; END IF;
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    DELETE FROM perdure.inbox WHERE session = _n AND key = _key RETURNING type, due_run INTO item;
    IF NOT FOUND THEN RETURN 'unchanged'; END IF;
    DELETE FROM perdure.reservations WHERE session = _n AND run_id = item.due_run AND item.type = 'run_started';
    PERFORM perdure.inbox_changed(_n, 1, NULL);
    INSERT INTO perdure.receipts VALUES (_request);
    RETURN 'done';
END $$;

CREATE OR REPLACE FUNCTION perdure.save_staged(_format integer, _id text, _epoch text, _head integer, _staged text)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM perdure.begin_unsynced_write(_format);
    UPDATE perdure.sessions SET staged = _staged WHERE id = _id AND epoch = _epoch AND head = _head;
    RETURN FOUND;
END $$;

-- Returns the inbox version, or null if the writer is stale.
CREATE OR REPLACE FUNCTION perdure.append(
    _format integer, _request text, _id text, _epoch text, _head integer, _taken text[], _status text,
    _total_tokens bigint, _updated_ms bigint, _snapshot bytea, _due_ms bigint, _due_program text, _due_run text,
    _inbox_version bigint, _ended_runs text[], _changes text, _keys text[], _bodies text[], _hashes text[],
    _files bytea[]
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    s record;
BEGIN
    PERFORM perdure.begin_write(_format);
    SELECT n, head, last_commit, inbox_version INTO s
    FROM perdure.sessions WHERE id = _id AND epoch = _epoch FOR NO KEY UPDATE;
    IF s.last_commit = _request THEN RETURN s.inbox_version; END IF;
    IF s.head IS DISTINCT FROM _head THEN RETURN NULL; END IF;
    IF _taken IS NOT NULL THEN
        IF (SELECT count(*) FROM perdure.inbox WHERE session = s.n AND key = ANY (_taken)) < cardinality(_taken) THEN
            RETURN NULL;
        END IF;
        DELETE FROM perdure.inbox WHERE session = s.n AND key = ANY (_taken);
    END IF;
    UPDATE perdure.sessions
    SET head = _head + coalesce(cardinality(_bodies), 0), status = _status, total_tokens = _total_tokens,
        updated_ms = _updated_ms, last_commit = _request, staged = NULL,
        due_ms = _due_ms, due_program = _due_program, due_run = _due_run
    WHERE n = s.n;
    INSERT INTO perdure.entries
    SELECT s.n, _head + i, key, body FROM unnest(_keys, _bodies) WITH ORDINALITY AS e (key, body, i);
    IF s.inbox_version != _inbox_version THEN  -- the due was worked out before a post or a withdrawal
        PERFORM perdure.inbox_changed(s.n, 0, min(due_ms))
        FROM perdure.inbox WHERE session = s.n AND due_program IS NULL;
    END IF;
    IF _changes IS NOT NULL THEN PERFORM perdure.record_runs(s.n, _changes::jsonb, false); END IF;
    IF _ended_runs IS NOT NULL THEN
        DELETE FROM perdure.reservations WHERE session = s.n AND run_id = ANY (_ended_runs);
    END IF;
    IF _hashes IS NOT NULL THEN PERFORM perdure.add_media(s.n, _hashes, _files); END IF;
    IF _snapshot IS NOT NULL THEN
        INSERT INTO perdure.snapshots VALUES (s.n, _snapshot) ON CONFLICT (session) DO UPDATE SET body = _snapshot;
    END IF;
    RETURN s.inbox_version;
END $$;

-- Live text goes out only if it has a follower. The settings keep that test on the index, however the table has grown.
CREATE OR REPLACE FUNCTION perdure.notify(_channels text[], _payloads text[], _live text) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM pg_notify(channel, payload) FROM unnest(_channels, _payloads) AS notice (channel, payload)
    WHERE right(channel, length(_live)) != _live
        OR (SELECT true FROM perdure.followers WHERE channel = notice.channel LIMIT 1);
END $$;
