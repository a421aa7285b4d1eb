-- A PostgreSQL store in format 2. Every later release must read it, so it is never changed.
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA perdure;
CREATE FUNCTION perdure.acquire(_format integer, _id text, _epoch text, _lease interval) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    s record;
BEGIN
    PERFORM perdure.begin_unsynced_write(_format);  -- if it is forgotten, its holder's first commit is refused
    SELECT epoch INTO s FROM perdure.sessions WHERE id = _id;  -- no lock yet: those who only wait write nothing
    IF s.epoch != _epoch AND perdure.is_held(s.epoch) THEN RETURN 'unchanged'; END IF;
    SELECT n, epoch, follows_crash INTO s FROM perdure.sessions WHERE id = _id FOR NO KEY UPDATE;
    IF NOT FOUND THEN RETURN 'missing'; END IF;
    IF s.epoch != _epoch AND perdure.is_held(s.epoch) THEN RETURN 'unchanged'; END IF;
    PERFORM perdure.keep_alive(split_part(_epoch, '.', 1), _lease);
    IF s.epoch IS DISTINCT FROM _epoch THEN s.follows_crash := s.epoch IS NOT NULL; END IF;
    UPDATE perdure.sessions SET epoch = _epoch, follows_crash = s.follows_crash, claimed_until = 0 WHERE n = s.n;
    RETURN CASE WHEN s.follows_crash THEN 'follows a crash' ELSE 'done' END;
END $$;
CREATE FUNCTION perdure.add_media(_n bigint, _hashes text[], _files bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF _hashes IS NOT NULL THEN
        -- The table lock that this takes keeps delete_session from removing a file that it finds already there.
        INSERT INTO perdure.media SELECT * FROM unnest(_hashes, _files) ORDER BY 1 ON CONFLICT DO NOTHING;
        INSERT INTO perdure.media_uses SELECT _n, unnest(_hashes) ON CONFLICT DO NOTHING;
    END IF;
END $$;
CREATE FUNCTION perdure.append(_format integer, _request text, _id text, _epoch text, _head integer, _taken text[], _status text, _total_tokens bigint, _updated_ms bigint, _snapshot bytea, _due_ms bigint, _due_program text, _due_run text, _inbox_version bigint, _ended_runs text[], _changes text, _keys text[], _bodies text[], _hashes text[], _files bytea[]) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.begin_unsynced_write(_format integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM perdure.begin_write(_format);
    SET LOCAL synchronous_commit = off;
END $$;
CREATE FUNCTION perdure.begin_write(_format integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _stored integer;
BEGIN
    SELECT format INTO _stored FROM perdure.store;
    IF _stored > _format THEN
        RAISE 'it has the newer format %; this perdure reads %. Upgrade it', _stored, _format;
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN SET LOCAL synchronous_commit = on; END IF;
END $$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE perdure.sessions (
    n bigint NOT NULL,
    id text NOT NULL,
    agent text NOT NULL,
    status text NOT NULL,
    metadata text NOT NULL,
    parent text,
    head integer NOT NULL,
    total_tokens bigint NOT NULL,
    created_ms bigint NOT NULL,
    updated_ms bigint NOT NULL,
    inbox_version bigint DEFAULT 0 NOT NULL,
    epoch text,
    last_commit text,
    due_ms bigint,
    due_program text,
    due_run text,
    claimed_until bigint DEFAULT 0 NOT NULL,
    staged text,
    follows_crash boolean DEFAULT false NOT NULL,
    forked_from text,
    root bigint,
    tags jsonb DEFAULT '{}'::jsonb NOT NULL
)
WITH (fillfactor='70');
CREATE FUNCTION perdure.claim(_format integer, _programs text[], _from_ms bigint, _now_ms bigint, _until_ms bigint, _limit integer, _skipped text[]) RETURNS SETOF perdure.sessions
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    _live text[];  -- a quick first test, since every running session is due
    _taken bigint[];
BEGIN
    PERFORM perdure.begin_unsynced_write(_format);
    _live := ARRAY(SELECT name FROM perdure.live_owners);
    _taken := ARRAY(
        SELECT free.n FROM unnest(_programs) AS program, LATERAL (
            SELECT n, due_ms FROM perdure.sessions s
            WHERE (parent IS NULL OR due_run = 'background') AND due_program = program
            AND due_ms BETWEEN _from_ms AND _now_ms AND CASE
                WHEN claimed_until > _now_ms OR split_part(epoch, '.', 1) = ANY (_live) THEN false
                WHEN _skipped IS NOT NULL
                    AND _skipped && ARRAY(SELECT label FROM perdure.labels WHERE session = s.n) THEN false
                ELSE NOT perdure.is_held(epoch) AND NOT perdure.is_held(
                    (SELECT owner FROM perdure.reservations WHERE session = s.n AND run_id = due_run)
                )
            END
            ORDER BY due_ms LIMIT _limit FOR NO KEY UPDATE OF s SKIP LOCKED
        ) free ORDER BY free.due_ms, free.n LIMIT _limit
    );
    RETURN QUERY UPDATE perdure.sessions SET claimed_until = _until_ms WHERE n = ANY (_taken) RETURNING *;
END $$;
CREATE FUNCTION perdure.create_session(_format integer, _request text, _id text, _agent text, _status text, _metadata text, _parent text, _forked_from text, _total_tokens bigint, _created_ms bigint, _updated_ms bigint, _labels text[], _tags text, _changes text, _due_ms bigint, _due_program text, _due_run text, _keys text[], _bodies text[], _inbox_keys text[], _inbox_types text[], _inbox_bodies text[], _inbox_due_ms bigint[], _inbox_programs text[], _inbox_runs text[], _hashes text[], _files bytea[]) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.delete_sessions(_format integer, _request text, _ids text[]) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.end_hold(_format integer, _kind text, _token text, _id text, _run text, _was_let_go boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _n bigint;
    _due_ms bigint;
BEGIN
    PERFORM perdure.begin_write(_format);
    IF _kind = 'lease' THEN
        UPDATE perdure.sessions SET epoch = CASE WHEN NOT _was_let_go THEN '' END
        WHERE id = _id AND epoch = _token RETURNING due_ms INTO _due_ms;
    ELSIF _kind = 'reservation' THEN
        SELECT n, due_ms INTO _n, _due_ms FROM perdure.sessions WHERE id = _id FOR NO KEY UPDATE;
        DELETE FROM perdure.reservations WHERE session = _n AND run_id = _run AND token = _token;
    ELSE
        DELETE FROM perdure.offers WHERE token = _token;
    END IF;
    RETURN _due_ms IS NOT NULL;
END $$;
CREATE FUNCTION perdure.inbox_changed(_n bigint, _changes integer, _wake_ms bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.is_active(_status text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT _status IN ('running', 'paused', 'waiting')
$$;
CREATE FUNCTION perdure.is_held(_epoch text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF _epoch IS NULL THEN RETURN false; END IF;
    RETURN EXISTS (SELECT FROM perdure.live_owners WHERE name = split_part(_epoch, '.', 1));
END $$;
CREATE FUNCTION perdure.keep_alive(_owner text, _lease interval) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM perdure.owners WHERE name = _owner AND renewed + lease / 2 > clock_timestamp()) THEN
        INSERT INTO perdure.owners VALUES (_owner, clock_timestamp(), _lease)
        ON CONFLICT (name) DO UPDATE SET renewed = clock_timestamp();
    END IF;
END $$;
CREATE FUNCTION perdure.lock_session(_format integer, _id text) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM perdure.begin_write(_format);
    RETURN (SELECT n FROM perdure.sessions WHERE id = _id FOR NO KEY UPDATE);
END $$;
CREATE FUNCTION perdure.next_due_ms(_programs text[], _now_ms bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN (
        SELECT min(first.due_ms) FROM unnest(_programs) AS program, LATERAL (
            SELECT due_ms FROM perdure.sessions WHERE (parent IS NULL OR due_run = 'background')
                AND due_program = program AND due_ms > _now_ms
            ORDER BY due_ms LIMIT 1
        ) first
    );
END $$;
CREATE FUNCTION perdure.notify(_channels text[], _payloads text[], _live text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    PERFORM pg_notify(channel, payload) FROM unnest(_channels, _payloads) AS notice (channel, payload)
    WHERE right(channel, length(_live)) != _live
        OR (SELECT true FROM perdure.followers WHERE channel = notice.channel LIMIT 1);
END $$;
CREATE FUNCTION perdure.offer(_format integer, _token text, _programs text[], _owner text, _lease interval) RETURNS void
    LANGUAGE sql
    AS $$
    SELECT perdure.begin_write(_format), perdure.keep_alive(_owner, _lease);
    INSERT INTO perdure.offers VALUES (_token, _owner, _programs)
    ON CONFLICT (token) DO UPDATE SET owner = _owner, programs = _programs
$$;
CREATE FUNCTION perdure.post(_format integer, _request text, _id text, _key text, _type text, _body text, _due_ms bigint, _due_program text, _due_run text, _room integer, _reserved_run text, _token text, _owner text, _lease interval, _hashes text[], _files bytea[]) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.postpone(_format integer, _id text, _until_ms bigint) RETURNS text
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM perdure.begin_write(_format);
    UPDATE perdure.sessions SET claimed_until = _until_ms WHERE id = _id;
    RETURN CASE WHEN FOUND THEN 'done' ELSE 'missing' END;
END $$;
CREATE FUNCTION perdure.record_runs(_n bigint, _changes jsonb, _is_imported boolean) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    latest record;
    change record;
    _last_request bigint;
    _added bigint;
    _run_hash bigint;
BEGIN
    SELECT r.n, r.run_id, coalesce(r.agent, s.agent) AS agent, s.parent IS NULL AS is_outermost,
        coalesce((SELECT tags FROM perdure.sessions WHERE n = s.root), s.tags) AS tags
    INTO latest FROM perdure.sessions s
    LEFT JOIN (SELECT * FROM perdure.runs WHERE session = _n ORDER BY n DESC LIMIT 1) r ON true WHERE s.n = _n;
    FOR change IN SELECT * FROM jsonb_to_recordset(_changes) AS (
        run_id text, agent text, started_ms bigint, status text, changed_ms bigint, error text, "limit" text,
        input_tokens bigint, output_tokens bigint, cost double precision, unpriced bigint, requests jsonb,
        unknown jsonb, settled text[]
    ) LOOP
        latest.agent := coalesce(change.agent, latest.agent);
        IF change.run_id IS NOT NULL AND change.run_id IS DISTINCT FROM latest.run_id THEN
            INSERT INTO perdure.runs VALUES (
                DEFAULT, _n, change.run_id, latest.is_outermost, latest.agent, change.status, change.started_ms,
                change.changed_ms, change.error, change."limit", change.input_tokens, change.output_tokens, change.cost,
                change.unpriced
            ) RETURNING n, run_id INTO latest.n, latest.run_id;
        ELSE
            UPDATE perdure.runs SET agent = latest.agent, status = coalesce(change.status, status),
                changed_ms = CASE WHEN change.status IS NULL THEN changed_ms ELSE change.changed_ms END,
                error = CASE WHEN change.status IS NULL THEN error ELSE change.error END,
                limit_name = CASE WHEN change.status IS NULL THEN limit_name ELSE change."limit" END,
                input_tokens = input_tokens + change.input_tokens, output_tokens = output_tokens + change.output_tokens,
                cost = cost + change.cost, unpriced = unpriced + change.unpriced
            WHERE n = latest.n;
        END IF;
        IF change.unknown != '[]' AND latest.n IS NOT NULL THEN
            INSERT INTO perdure.unknown_calls SELECT DISTINCT ON (id) _n, id, name, seq, latest.n
            FROM jsonb_to_recordset(change.unknown) AS (id text, name text, seq integer) ORDER BY id, seq DESC
            ON CONFLICT (session, call_id) DO UPDATE SET seq = excluded.seq, run = excluded.run;
        END IF;
        IF change.settled != '{}' THEN
            DELETE FROM perdure.unknown_calls WHERE session = _n AND call_id = ANY (change.settled);
        END IF;
        IF change.requests != '[]' THEN
            _run_hash := hashtext(coalesce(latest.run_id, ''));
            WITH added AS (
                INSERT INTO perdure.requests (at_ms, digest, model, input_tokens, output_tokens, cost, agent, tags)
                SELECT at_ms, digest # _run_hash, model, input_tokens, output_tokens, cost, latest.agent, latest.tags
                FROM jsonb_to_recordset(change.requests) AS one (
                    at_ms bigint, digest bigint, model text, input_tokens bigint, output_tokens bigint,
                    cost double precision
                ) WHERE NOT _is_imported OR 0 = (
                    SELECT count(*) FROM perdure.requests WHERE at_ms = one.at_ms AND digest = one.digest # _run_hash
                )
                RETURNING n
            ) SELECT max(n), count(*) INTO _last_request, _added FROM added;
            IF _last_request % 256 < _added THEN PERFORM perdure.sum_requests(); END IF;
        END IF;
    END LOOP;
END $$;
CREATE FUNCTION perdure.renew(_format integer, _owner text, _lease interval) RETURNS void
    LANGUAGE sql
    AS $$
    SELECT perdure.begin_write(_format);
    INSERT INTO perdure.owners VALUES (_owner, clock_timestamp(), _lease)
    ON CONFLICT (name) DO UPDATE SET renewed = clock_timestamp()
$$;
CREATE FUNCTION perdure.reserve(_format integer, _id text, _run text, _token text, _owner text, _lease interval) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    _n bigint := perdure.lock_session(_format, _id);
BEGIN
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    RETURN perdure.reserve_in(_n, _run, _token, _owner, _lease);
END $$;
CREATE FUNCTION perdure.reserve_in(_n bigint, _run text, _token text, _owner text, _lease interval) RETURNS text
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM perdure.keep_alive(_owner, _lease);
    INSERT INTO perdure.reservations AS old VALUES (_n, _run, _token, _owner)
    ON CONFLICT (session, run_id) DO UPDATE SET token = _token, owner = _owner
    WHERE old.token = _token OR NOT perdure.is_held(old.owner);
    RETURN CASE WHEN FOUND THEN 'done' ELSE 'unchanged' END;
END $$;
CREATE FUNCTION perdure.save_staged(_format integer, _id text, _epoch text, _head integer, _staged text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM perdure.begin_unsynced_write(_format);
    UPDATE perdure.sessions SET staged = _staged WHERE id = _id AND epoch = _epoch AND head = _head;
    RETURN FOUND;
END $$;
CREATE FUNCTION perdure.set_metadata(_format integer, _id text, _metadata text, _tags text, _labels text[]) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    _n bigint := perdure.lock_session(_format, _id);
BEGIN
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    UPDATE perdure.sessions SET metadata = _metadata, tags = _tags::jsonb WHERE n = _n;
    DELETE FROM perdure.labels WHERE session = _n;
    INSERT INTO perdure.labels SELECT unnest(_labels), _n;
    RETURN 'done';
END $$;
CREATE FUNCTION perdure.sum_requests() RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock('perdure.usage_days'::regclass::oid::bigint) THEN RETURN; END IF;
    WITH summed AS (UPDATE perdure.requests SET is_summed = true WHERE NOT is_summed RETURNING *)
    INSERT INTO perdure.usage_days AS old
    SELECT key, value, at_ms / 86400000, agent, model, count(*), sum(input_tokens), sum(output_tokens),
        coalesce(sum(cost), 0), count(*) - count(cost)
    FROM summed, jsonb_each_text(tags || '{"": ""}') GROUP BY 1, 2, 3, 4, 5
    ON CONFLICT (key, value, day, agent, model) DO UPDATE SET requests = old.requests + excluded.requests,
        input_tokens = old.input_tokens + excluded.input_tokens,
        output_tokens = old.output_tokens + excluded.output_tokens,
        cost = old.cost + excluded.cost, unpriced = old.unpriced + excluded.unpriced;
END $$;
CREATE FUNCTION perdure.tick(_format integer, _request text, _name text, _before_ms bigint, _plan text, _through_ms bigint, _fired_ms bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM perdure.begin_write(_format);
    IF _before_ms IS NULL THEN
        INSERT INTO perdure.schedules VALUES (_name, _plan, _through_ms, _fired_ms) ON CONFLICT DO NOTHING;
    ELSE
        UPDATE perdure.schedules SET plan = _plan, through_ms = _through_ms, fired_ms = _fired_ms
        WHERE name = _name AND through_ms = _before_ms;
    END IF;
    IF NOT FOUND THEN RETURN perdure.was_done(_request); END IF;
    INSERT INTO perdure.receipts VALUES (_request) ON CONFLICT DO NOTHING;
    RETURN true;
END $$;
CREATE FUNCTION perdure.was_done(_request text) RETURNS boolean
    LANGUAGE sql STABLE
    AS $$
    SELECT EXISTS (SELECT FROM perdure.receipts WHERE request = _request)
$$;
CREATE FUNCTION perdure.withdraw(_format integer, _request text, _id text, _key text) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
CREATE TABLE perdure.entries (
    session bigint NOT NULL,
    seq integer NOT NULL,
    key text,
    body text NOT NULL
);
CREATE UNLOGGED TABLE perdure.followers (
    channel text NOT NULL,
    pid integer NOT NULL
);
CREATE TABLE perdure.inbox (
    n bigint NOT NULL,
    session bigint NOT NULL,
    key text NOT NULL,
    type text NOT NULL,
    body text NOT NULL,
    due_ms bigint,
    due_program text,
    due_run text
);
ALTER TABLE perdure.inbox ALTER COLUMN n ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME perdure.inbox_n_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE perdure.labels (
    label text NOT NULL,
    session bigint NOT NULL
);
CREATE TABLE perdure.owners (
    name text NOT NULL,
    renewed timestamp with time zone NOT NULL,
    lease interval NOT NULL
);
CREATE VIEW perdure.live_owners AS
 SELECT owners.name
   FROM perdure.owners
  WHERE ((GREATEST(owners.renewed, pg_postmaster_start_time()) + owners.lease) > clock_timestamp());
CREATE TABLE perdure.media (
    hash text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE perdure.media_uses (
    session bigint NOT NULL,
    hash text NOT NULL
);
CREATE TABLE perdure.offers (
    token text NOT NULL,
    owner text NOT NULL,
    programs text[] NOT NULL
);
CREATE TABLE perdure.receipts (
    request text NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE perdure.requests (
    n bigint NOT NULL,
    at_ms bigint NOT NULL,
    digest bigint NOT NULL,
    model text NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost double precision,
    agent text NOT NULL,
    tags jsonb NOT NULL,
    is_summed boolean DEFAULT false NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='50000');
ALTER TABLE perdure.requests ALTER COLUMN n ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME perdure.requests_n_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE perdure.reservations (
    session bigint NOT NULL,
    run_id text NOT NULL,
    token text NOT NULL,
    owner text NOT NULL
);
CREATE TABLE perdure.runs (
    n bigint NOT NULL,
    session bigint NOT NULL,
    run_id text NOT NULL,
    is_outermost boolean NOT NULL,
    agent text NOT NULL,
    status text NOT NULL,
    started_ms bigint NOT NULL,
    changed_ms bigint NOT NULL,
    error text,
    limit_name text,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost double precision NOT NULL,
    unpriced bigint NOT NULL
)
WITH (fillfactor='90');
ALTER TABLE perdure.runs ALTER COLUMN n ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME perdure.runs_n_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE perdure.schedules (
    name text NOT NULL,
    plan text NOT NULL,
    through_ms bigint NOT NULL,
    fired_ms bigint
);
ALTER TABLE perdure.sessions ALTER COLUMN n ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME perdure.sessions_n_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE perdure.snapshots (
    session bigint NOT NULL,
    body bytea NOT NULL
);
CREATE TABLE perdure.store (
    format integer NOT NULL,
    id text DEFAULT "left"(md5((gen_random_uuid())::text), 8) NOT NULL
);
CREATE TABLE perdure.unknown_calls (
    session bigint NOT NULL,
    call_id text NOT NULL,
    name text NOT NULL,
    seq integer NOT NULL,
    run bigint NOT NULL
);
CREATE TABLE perdure.usage_days (
    key text NOT NULL,
    value text NOT NULL,
    day bigint NOT NULL,
    agent text NOT NULL,
    model text NOT NULL,
    requests bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost double precision NOT NULL,
    unpriced bigint NOT NULL
);
INSERT INTO perdure.entries VALUES (1, 1, 'run:c0e27c1ba649f766', '{"type":"run_started","run_id":"c0e27c1ba649f766","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Wire A17"}]},"at":1798695313421}');
INSERT INTO perdure.entries VALUES (1, 2, NULL, '{"type":"input_checked","input":[1,0],"at":1798695313425}');
INSERT INTO perdure.entries VALUES (1, 3, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_b005fd67eaa1de9ad603725e","name":"transfer_to_billing","arguments":"{}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":58,"overhead":51,"at":1798695313425}');
INSERT INTO perdure.entries VALUES (1, 4, NULL, '{"type":"tool_started","call_id":"call_b005fd67eaa1de9ad603725e","name":"transfer_to_billing","arguments":{},"repeatable":true,"at":1798695313426}');
INSERT INTO perdure.entries VALUES (1, 5, NULL, '{"type":"tool_finished","call_id":"call_b005fd67eaa1de9ad603725e","name":"transfer_to_billing","content":"Transferred. You are now the agent billing: go on with the conversation.","hands_to":"billing","at":1798695313428}');
INSERT INTO perdure.entries VALUES (1, 6, NULL, '{"type":"handed_off","source":"triage","target":"billing","call_id":"call_b005fd67eaa1de9ad603725e","limits":{"max_turns":100},"at":1798695313429}');
INSERT INTO perdure.entries VALUES (1, 7, NULL, '{"type":"instructions_changed","text":"Bill.","at":1798695313431}');
INSERT INTO perdure.entries VALUES (1, 8, NULL, '{"type":"tools_changed","withheld":["close_account"],"at":1798695313432}');
INSERT INTO perdure.entries VALUES (1, 9, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_b16e23094c2c60d18ec32117","name":"wire","arguments":"{\"order\":\"A17\"}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":249,"overhead":197,"at":1798695313432}');
INSERT INTO perdure.entries VALUES (1, 10, NULL, '{"type":"tool_started","call_id":"call_b16e23094c2c60d18ec32117","name":"wire","arguments":{"order":"A17"},"at":1798695313432}');
INSERT INTO perdure.entries VALUES (1, 11, NULL, '{"type":"tool_finished","call_id":"call_b16e23094c2c60d18ec32117","name":"wire","content":"Outcome unknown: the call had started when this went wrong: the bank did not answer. It may or may not have taken effect. Check before you try it again.","outcome":"unknown","duration_ms":2,"at":1798695313435}');
INSERT INTO perdure.entries VALUES (1, 12, NULL, '{"type":"attempt_failed","usage":[{"input_tokens":7,"cost":0.25}],"at":1798695313438}');
INSERT INTO perdure.entries VALUES (1, 13, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"The bank is silent."}]},"stop_reason":"Stop","usage":{"input_tokens":100,"output_tokens":1,"model":"scripted:model","cost":0.5},"duration_ms":1,"projected_tokens":310,"overhead":197,"at":1798695313439}');
INSERT INTO perdure.entries VALUES (1, 14, NULL, '{"type":"run_ended","run_id":"c0e27c1ba649f766","status":"finished","at":1798695313445}');
INSERT INTO perdure.entries VALUES (1, 15, 'settled:11', '{"type":"outcome_settled","call_id":"call_b16e23094c2c60d18ec32117","name":"wire","result_seq":11,"happened":true,"message":{"role":"user","parts":[{"type":"text","text":"A person has checked the earlier call to wire whose outcome was unknown: it took effect. They recorded: {\"id\":1}"}]},"result":{"id":1},"by":"ann","at":1798695313452}');
INSERT INTO perdure.entries VALUES (1, 16, 'run:337aec17aaa06b7a', '{"type":"run_started","run_id":"337aec17aaa06b7a","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"My password is x"}]},"at":1798695313458}');
INSERT INTO perdure.entries VALUES (1, 17, NULL, '{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695313459}');
INSERT INTO perdure.entries VALUES (1, 18, NULL, '{"type":"input_denied","input":[16,0],"guard":"screen","reason":"No passwords.","at":1798695313460}');
INSERT INTO perdure.entries VALUES (1, 19, NULL, '{"type":"run_ended","run_id":"337aec17aaa06b7a","status":"failed","error":"The guard screen denied the input: No passwords.","at":1798695313461}');
INSERT INTO perdure.entries VALUES (1, 20, 'run:837d9c2a9e7f872b', '{"type":"run_started","run_id":"837d9c2a9e7f872b","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Is it safe?"}]},"at":1798695313465}');
INSERT INTO perdure.entries VALUES (1, 21, NULL, '{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695313465}');
INSERT INTO perdure.entries VALUES (1, 22, NULL, '{"type":"input_checked","input":[20,0],"at":1798695313466}');
INSERT INTO perdure.entries VALUES (1, 23, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[]},"stop_reason":"Aborted","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":151,"overhead":197,"at":1798695313467}');
INSERT INTO perdure.entries VALUES (1, 24, NULL, '{"type":"answer_denied","guard":"screen","reason":"No passwords.","at":1798695313467}');
INSERT INTO perdure.entries VALUES (1, 25, NULL, '{"type":"run_ended","run_id":"837d9c2a9e7f872b","status":"failed","error":"The guard screen denied the answer: No passwords.","at":1798695313468}');
INSERT INTO perdure.entries VALUES (1, 26, 'run:5c81c2f11b5ff1c1', '{"type":"run_started","run_id":"5c81c2f11b5ff1c1","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Take my card"}]},"at":1798695313471}');
INSERT INTO perdure.entries VALUES (1, 27, NULL, '{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695313472}');
INSERT INTO perdure.entries VALUES (1, 28, NULL, '{"type":"input_checked","input":[26,0],"at":1798695313473}');
INSERT INTO perdure.entries VALUES (1, 29, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_9b579cee6a7b366d7ca4533b","name":"card","arguments":"{}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":165,"overhead":197,"at":1798695313473}');
INSERT INTO perdure.entries VALUES (1, 30, NULL, '{"type":"tool_started","call_id":"call_9b579cee6a7b366d7ca4533b","name":"card","arguments":{},"repeatable":true,"at":1798695313473}');
INSERT INTO perdure.entries VALUES (1, 31, NULL, '{"type":"background_started","call_id":"call_9b579cee6a7b366d7ca4533b","name":"card","arguments":{},"agent":"billing","tool_version":"99334726611ccf58","first_agent":"triage","at":1798695313473}');
INSERT INTO perdure.entries VALUES (1, 32, NULL, '{"type":"tool_finished","call_id":"call_9b579cee6a7b366d7ca4533b","name":"card","content":"Started in the background as call_9b579cee6a7b366d7ca4533b. Its outcome will come in a later message. Do not call it again to check.","at":1798695313473}');
INSERT INTO perdure.entries VALUES (1, 33, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"Started."}]},"stop_reason":"Stop","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":226,"overhead":197,"at":1798695313479}');
INSERT INTO perdure.entries VALUES (1, 34, NULL, '{"type":"run_ended","run_id":"5c81c2f11b5ff1c1","status":"finished","at":1798695313480}');
INSERT INTO perdure.entries VALUES (2, 1, 'run:background', '{"type":"run_started","run_id":"background","agent":"billing","message":{"role":"user","parts":[{"type":"text","text":"{\"type\":\"background_started\",\"call_id\":\"call_9b579cee6a7b366d7ca4533b\",\"name\":\"card\",\"arguments\":{},\"agent\":\"billing\",\"tool_version\":\"99334726611ccf58\",\"first_agent\":\"triage\",\"at\":1798695313473}"}]},"is_background":true,"at":1798695313481}');
INSERT INTO perdure.entries VALUES (2, 2, NULL, '{"type":"step_started","call_id":"call_9b579cee6a7b366d7ca4533b","kind":"call","name":"card","at":1798695313482}');
INSERT INTO perdure.entries VALUES (2, 3, NULL, '{"type":"tool_started","call_id":"call_9b579cee6a7b366d7ca4533b","name":"card","arguments":{},"repeatable":true,"at":1798695313487}');
INSERT INTO perdure.entries VALUES (3, 1, 'run:task', '{"type":"run_started","run_id":"task","agent":"card","message":{"role":"user","parts":[{"type":"text","text":"{}"}]},"is_workflow":true,"at":1798695313490}');
INSERT INTO perdure.entries VALUES (3, 2, NULL, '{"type":"wait_started","wait_id":"wait_822c5cbaf8d273aa72c38724","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"at":1798695313491}');
INSERT INTO perdure.entries VALUES (2, 4, NULL, '{"type":"wait_started","wait_id":"wait_822c5cbaf8d273aa72c38724","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"via":"call_9b579cee6a7b366d7ca4533b","at":1798695313492}');
INSERT INTO perdure.entries VALUES (1, 35, NULL, '{"type":"background_waiting","call_id":"call_9b579cee6a7b366d7ca4533b","as_of":4,"waits":[{"type":"wait_started","wait_id":"wait_822c5cbaf8d273aa72c38724","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"via":"call_9b579cee6a7b366d7ca4533b","at":1798695313492}],"at":1798695313498}');
INSERT INTO perdure.entries VALUES (3, 4, 'wait:wait_822c5cbaf8d273aa72c38724', '{"type":"wait_ended","wait_id":"wait_822c5cbaf8d273aa72c38724","outcome":"answered","value":1,"at":1798695314500}');
INSERT INTO perdure.entries VALUES (3, 5, NULL, '{"type":"run_resumed","run_id":"task","at":1798695314500}');
INSERT INTO perdure.entries VALUES (3, 6, NULL, '{"type":"run_ended","run_id":"task","status":"finished","answer":"1","at":1798695314503}');
INSERT INTO perdure.entries VALUES (1, 42, 'run:cf3bd74c2e3f7d5d', '{"type":"run_started","run_id":"cf3bd74c2e3f7d5d","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Refund A17"}]},"at":1798695315495}');
INSERT INTO perdure.entries VALUES (1, 43, NULL, '{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695315497}');
INSERT INTO perdure.entries VALUES (1, 44, NULL, '{"type":"input_checked","input":[42,0],"at":1798695315498}');
INSERT INTO perdure.entries VALUES (1, 45, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_5eb68ede1c8793a42d341d4b","name":"refund","arguments":"{\"order\":\"A17\"}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":316,"overhead":197,"at":1798695315498}');
INSERT INTO perdure.entries VALUES (1, 46, NULL, '{"type":"tool_started","call_id":"call_5eb68ede1c8793a42d341d4b","name":"refund","arguments":{"order":"A17"},"repeatable":true,"at":1798695315499}');
INSERT INTO perdure.entries VALUES (1, 47, NULL, '{"type":"background_started","call_id":"call_5eb68ede1c8793a42d341d4b","name":"refund","arguments":{"order":"A17"},"agent":"billing","tool_version":"0305940336486742","held":{"id":"call_5eb68ede1c8793a42d341d4b","name":"refund","arguments":{"order":"A17"},"agent":"billing","raised_at":"2026-12-31T05:35:15.498000Z"},"first_agent":"triage","at":1798695315499}');
INSERT INTO perdure.entries VALUES (1, 48, NULL, '{"type":"tool_finished","call_id":"call_5eb68ede1c8793a42d341d4b","name":"refund","content":"Started in the background as call_5eb68ede1c8793a42d341d4b, and is waiting for a person''s approval. Its outcome will come in a later message. Do not call it again to check.","at":1798695315499}');
INSERT INTO perdure.entries VALUES (4, 1, 'run:background', '{"type":"run_started","run_id":"background","agent":"billing","message":{"role":"user","parts":[{"type":"text","text":"{\"type\":\"background_started\",\"call_id\":\"call_5eb68ede1c8793a42d341d4b\",\"name\":\"refund\",\"arguments\":{\"order\":\"A17\"},\"agent\":\"billing\",\"tool_version\":\"0305940336486742\",\"held\":{\"id\":\"call_5eb68ede1c8793a42d341d4b\",\"name\":\"refund\",\"arguments\":{\"order\":\"A17\"},\"agent\":\"billing\",\"raised_at\":\"2026-12-31T05:35:15.498000Z\"},\"first_agent\":\"triage\",\"at\":1798695315499}"}]},"is_background":true,"at":1798695315500}');
INSERT INTO perdure.entries VALUES (4, 2, NULL, '{"type":"step_started","call_id":"call_5eb68ede1c8793a42d341d4b","kind":"call","name":"refund","arguments":{"order":"A17"},"at":1798695315500}');
INSERT INTO perdure.entries VALUES (4, 3, NULL, '{"type":"approval_requested","call":{"id":"call_5eb68ede1c8793a42d341d4b","name":"refund","arguments":{"order":"A17"},"agent":"billing","raised_at":"2026-12-31T05:35:15.498000Z"},"tool_version":"0305940336486742","at":1798695315500}');
INSERT INTO perdure.entries VALUES (4, 4, NULL, '{"type":"run_paused","run_id":"background","at":1798695315500}');
INSERT INTO perdure.entries VALUES (1, 49, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"I have asked."}]},"stop_reason":"Stop","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":391,"overhead":197,"at":1798695315506}');
INSERT INTO perdure.entries VALUES (1, 50, NULL, '{"type":"run_ended","run_id":"cf3bd74c2e3f7d5d","status":"finished","at":1798695315507}');
INSERT INTO perdure.entries VALUES (5, 2, NULL, '{"type":"step_started","call_id":"call_66175e68d3c92b717b50abc6","kind":"now","name":"now","at":1798695316519}');
INSERT INTO perdure.entries VALUES (5, 3, NULL, '{"type":"wait_started","wait_id":"wait_c385a715f04510abc6ff5bad","kind":"signal","name":"note","workflow":"claim","schema":{"type":"string"},"at":1798695316519}');
INSERT INTO perdure.entries VALUES (5, 4, NULL, '{"type":"run_waiting","run_id":"k","at":1798695316520}');
INSERT INTO perdure.entries VALUES (5, 5, NULL, '{"type":"run_resumed","run_id":"k","at":1798695316524}');
INSERT INTO perdure.entries VALUES (5, 6, 'signal:1', '{"type":"signalled","name":"note","key":"1","value":"first","at":1798695316525}');
INSERT INTO perdure.entries VALUES (5, 7, 'wait:wait_c385a715f04510abc6ff5bad', '{"type":"wait_ended","wait_id":"wait_c385a715f04510abc6ff5bad","outcome":"signalled","value":"first","by":"note","at":1798695316525}');
INSERT INTO perdure.entries VALUES (5, 8, NULL, '{"type":"step_started","call_id":"call_ae35b7b5b80315cff88fb80f","kind":"call","name":"pay","arguments":{"order":"A17"},"at":1798695316525}');
INSERT INTO perdure.entries VALUES (5, 9, NULL, '{"type":"tool_started","call_id":"call_ae35b7b5b80315cff88fb80f","name":"pay","arguments":{"order":"A17"},"at":1798695316526}');
INSERT INTO perdure.entries VALUES (5, 10, NULL, '{"type":"tool_finished","call_id":"call_ae35b7b5b80315cff88fb80f","name":"pay","content":"\"paid A17\"","is_json":true,"at":1798695316526}');
INSERT INTO perdure.entries VALUES (5, 11, NULL, '{"type":"step_started","call_id":"call_be3745864ce7b615e974ea82","kind":"run","name":"card","at":1798695316528}');
INSERT INTO perdure.entries VALUES (5, 12, NULL, '{"type":"tool_started","call_id":"call_be3745864ce7b615e974ea82","name":"card","arguments":{},"repeatable":true,"at":1798695316528}');
INSERT INTO perdure.entries VALUES (6, 3, NULL, '{"type":"run_paused","run_id":"task","at":1798695316549}');
INSERT INTO perdure.entries VALUES (7, 1, 'run:a84d66801887ce8e', '{"type":"run_started","run_id":"a84d66801887ce8e","agent":"nap","message":{"role":"user","parts":[{"type":"text","text":"{}"}]},"is_workflow":true,"at":1798695316556}');
INSERT INTO perdure.entries VALUES (7, 2, NULL, '{"type":"wait_started","wait_id":"wait_d810362d1d973b397350f1c2","kind":"timer","name":"sleep(60 s)","workflow":"nap","deadline":1798695376557,"at":1798695316557}');
INSERT INTO perdure.entries VALUES (7, 3, NULL, '{"type":"run_waiting","run_id":"a84d66801887ce8e","at":1798695316558}');
INSERT INTO perdure.entries VALUES (3, 3, NULL, '{"type":"run_paused","run_id":"task","at":1798695313492}');
INSERT INTO perdure.entries VALUES (2, 5, NULL, '{"type":"run_paused","run_id":"background","at":1798695313496}');
INSERT INTO perdure.entries VALUES (2, 6, 'wait:wait_822c5cbaf8d273aa72c38724', '{"type":"wait_ended","wait_id":"wait_822c5cbaf8d273aa72c38724","outcome":"answered","value":1,"at":1798695314489}');
INSERT INTO perdure.entries VALUES (2, 7, NULL, '{"type":"run_resumed","run_id":"background","at":1798695314489}');
INSERT INTO perdure.entries VALUES (1, 36, NULL, '{"type":"background_waiting","call_id":"call_9b579cee6a7b366d7ca4533b","as_of":7,"at":1798695314495}');
INSERT INTO perdure.entries VALUES (2, 8, NULL, '{"type":"tool_finished","call_id":"call_9b579cee6a7b366d7ca4533b","name":"card","content":"1","duration_ms":10,"is_json":true,"at":1798695314504}');
INSERT INTO perdure.entries VALUES (2, 9, NULL, '{"type":"run_ended","run_id":"background","status":"finished","at":1798695314508}');
INSERT INTO perdure.entries VALUES (1, 37, 'run:call_9b579cee6a7b366d7ca4533b', '{"type":"run_started","run_id":"call_9b579cee6a7b366d7ca4533b","agent":"triage","message":{"role":"user","parts":[]},"is_woken":true,"at":1798695314511}');
INSERT INTO perdure.entries VALUES (1, 38, NULL, '{"type":"background_finished","result":{"type":"tool_finished","call_id":"call_9b579cee6a7b366d7ca4533b","name":"card","content":"1","duration_ms":10,"is_json":true,"at":1798695314504},"agent":"triage","at":1798695314511}');
INSERT INTO perdure.entries VALUES (1, 39, NULL, '{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695314512}');
INSERT INTO perdure.entries VALUES (1, 40, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"I have your card."}]},"stop_reason":"Stop","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":298,"overhead":197,"at":1798695314513}');
INSERT INTO perdure.entries VALUES (1, 41, NULL, '{"type":"run_ended","run_id":"call_9b579cee6a7b366d7ca4533b","status":"finished","at":1798695314514}');
INSERT INTO perdure.entries VALUES (5, 1, 'run:k', '{"type":"run_started","run_id":"k","agent":"claim","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"A17\"}"}]},"is_workflow":true,"at":1798695316515}');
INSERT INTO perdure.entries VALUES (6, 1, 'run:task', '{"type":"run_started","run_id":"task","agent":"card","message":{"role":"user","parts":[{"type":"text","text":"{}"}]},"is_workflow":true,"at":1798695316546}');
INSERT INTO perdure.entries VALUES (6, 2, NULL, '{"type":"wait_started","wait_id":"wait_e927f24c9598ca1744a3e51b","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"at":1798695316549}');
INSERT INTO perdure.entries VALUES (5, 13, NULL, '{"type":"wait_started","wait_id":"wait_e927f24c9598ca1744a3e51b","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"via":"call_be3745864ce7b615e974ea82","at":1798695316549}');
INSERT INTO perdure.entries VALUES (5, 14, NULL, '{"type":"run_paused","run_id":"k","at":1798695316551}');
INSERT INTO perdure.entries VALUES (9, 1, 'run:k', '{"type":"run_started","run_id":"k","agent":"job","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"B2\"}"}]},"is_workflow":true,"has_deps":true,"at":1798695317669}');
INSERT INTO perdure.entries VALUES (9, 2, NULL, '{"type":"step_started","call_id":"call_7f2ef51f90617d66ae71a432","kind":"call","name":"pay","arguments":{"order":"B2"},"at":1798695317682}');
INSERT INTO perdure.entries VALUES (9, 3, NULL, '{"type":"tool_started","call_id":"call_7f2ef51f90617d66ae71a432","name":"pay","arguments":{"order":"B2"},"at":1798695317682}');
INSERT INTO perdure.inbox VALUES (16, 5, 'signal:2', 'signalled', '{"type":"signalled","name":"note","key":"2","value":"second","at":1798695316522}', 1798695316522, NULL, NULL);
INSERT INTO perdure.inbox VALUES (19, 8, 'run:k', 'run_started', '{"type":"run_started","run_id":"k","agent":"job","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"C3\"}"}]},"is_workflow":true,"at":1798695317098}', 1798695317098, 'job', 'k');
INSERT INTO perdure.labels VALUES ('89a5b5097248ec556a24d37aaf1b405f', 1);
INSERT INTO perdure.labels VALUES ('89a5b5097248ec556a24d37aaf1b405f', 2);
INSERT INTO perdure.labels VALUES ('89a5b5097248ec556a24d37aaf1b405f', 4);
INSERT INTO perdure.owners VALUES ('45ae264180bc52a5', '2026-12-31 05:35:15.881489+00', '00:00:10');
INSERT INTO perdure.owners VALUES ('a0dde5bda4f6dabd', '2026-12-31 05:35:16.592798+00', '00:00:10');
INSERT INTO perdure.owners VALUES ('b3a583b8fefdb0ff', '2026-12-31 05:35:17.661612+00', '00:00:10');
INSERT INTO perdure.receipts VALUES ('1a2ca98600225c021549dc7a724', '2026-12-31 05:35:13.410529+00');
INSERT INTO perdure.receipts VALUES ('1a2ca9860069d07296c64d0b242', '2026-12-31 05:35:13.414628+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98602a1edfd1212961dbde', '2026-12-31 05:35:13.450535+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98602eb244cc532e90665e', '2026-12-31 05:35:13.454581+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98603687e9397354cfc080', '2026-12-31 05:35:13.462879+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98603db49fa2d6265e5db2', '2026-12-31 05:35:13.469323+00');
INSERT INTO perdure.receipts VALUES ('1a2ca9860428b88403a3e74c5e3', '2026-12-31 05:35:13.474677+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986044ffa5cb09d8e7cc2a', '2026-12-31 05:35:13.476288+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986050118339f69d8670d2', '2026-12-31 05:35:13.488671+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986051679f97e2d673b216', '2026-12-31 05:35:13.489217+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986056c3a2c9813864a0e1', '2026-12-31 05:35:13.495055+00');
INSERT INTO perdure.receipts VALUES ('1a2ca9864371418f98867016819', '2026-12-31 05:35:14.487324+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98643b023d76cd8100e182', '2026-12-31 05:35:14.491871+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98644054f627a2fafd593f', '2026-12-31 05:35:14.496742+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98644a5038dc7940724ae5', '2026-12-31 05:35:14.507015+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986824d886f7f9cc6e6c7f', '2026-12-31 05:35:15.49251+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98682cde6b47f9af20a96f', '2026-12-31 05:35:15.500413+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c204bf3238d9e2a40e6', '2026-12-31 05:35:16.512739+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c21f2375fbde0d99b16', '2026-12-31 05:35:16.513729+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c295144b6373797b97e', '2026-12-31 05:35:16.521629+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c2af4d4a74667f9f0aa', '2026-12-31 05:35:16.522545+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c3996dfaa6d7986480f', '2026-12-31 05:35:16.538018+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c3c81257446d2bd07fd', '2026-12-31 05:35:16.54053+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c49b08886fe7755ec4a', '2026-12-31 05:35:16.553359+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c4ad4907e147468a033', '2026-12-31 05:35:16.554181+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986c80c92e743c49b21a5a', '2026-12-31 05:35:16.608185+00');
INSERT INTO perdure.receipts VALUES ('1a2ca986e6ad7993f9f55e2ad11', '2026-12-31 05:35:17.098411+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98709564b45285d4a3759d', '2026-12-31 05:35:17.653998+00');
INSERT INTO perdure.receipts VALUES ('1a2ca98709ace6e09ce658d0dbe', '2026-12-31 05:35:17.65861+00');
INSERT INTO perdure.requests VALUES (1, 1798695313425, 1143737618, 'scripted:model', 0, 0, 0, 'triage', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (2, 1798695313432, 1538714906, 'scripted:model', 0, 0, 0, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (3, 1798695313438, 690150226, '', 7, 0, 0.25, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (4, 1798695313439, 2731964801, 'scripted:model', 100, 1, 0.5, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (5, 1798695313467, -2196541827, 'scripted:model', 0, 0, 0, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (6, 1798695313473, 2514329879, 'scripted:model', 0, 0, 0, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (7, 1798695313479, 2347940866, 'scripted:model', 0, 0, 0, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (8, 1798695314513, 1249293922, 'scripted:model', 0, 0, 0, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (9, 1798695315498, -802152997, 'scripted:model', 0, 0, 0, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.requests VALUES (10, 1798695315506, -2349621228, 'scripted:model', 0, 0, 0, 'billing', '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}', false);
INSERT INTO perdure.reservations VALUES (9, 'k', '8bb2197ee870ffe4', 'b3a583b8fefdb0ff');
INSERT INTO perdure.runs VALUES (1, 1, 'c0e27c1ba649f766', true, 'billing', 'finished', 1798695313421, 1798695313445, NULL, NULL, 107, 1, 0.75, 0);
INSERT INTO perdure.runs VALUES (2, 1, '337aec17aaa06b7a', true, 'billing', 'failed', 1798695313458, 1798695313461, 'The guard screen denied the input: No passwords.', NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (3, 1, '837d9c2a9e7f872b', true, 'billing', 'failed', 1798695313465, 1798695313468, 'The guard screen denied the answer: No passwords.', NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (4, 1, '5c81c2f11b5ff1c1', true, 'billing', 'finished', 1798695313471, 1798695313480, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (6, 3, 'task', false, 'card', 'finished', 1798695313490, 1798695314503, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (5, 2, 'background', false, 'billing', 'finished', 1798695313481, 1798695314508, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (7, 1, 'call_9b579cee6a7b366d7ca4533b', true, 'billing', 'finished', 1798695314511, 1798695314514, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (9, 4, 'background', false, 'billing', 'paused', 1798695315500, 1798695315500, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (8, 1, 'cf3bd74c2e3f7d5d', true, 'billing', 'finished', 1798695315495, 1798695315507, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (11, 6, 'task', false, 'card', 'paused', 1798695316546, 1798695316549, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (10, 5, 'k', true, 'claim', 'paused', 1798695316515, 1798695316551, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (12, 7, 'a84d66801887ce8e', true, 'nap', 'waiting', 1798695316556, 1798695316558, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.runs VALUES (13, 9, 'k', true, 'job', 'running', 1798695317669, 1798695317669, NULL, NULL, 0, 0, 0, 0);
INSERT INTO perdure.schedules VALUES ('nightly', '{"agent":"card","when":"0 3 * * *","timezone":"Europe/Oslo","metadata":{"schedule":"nightly"}}', 1798695316596, NULL);
INSERT INTO perdure.sessions VALUES (1, 'desk', 'triage', 'finished', '{"team":"süd"}', NULL, 50, 108, 1798695313367, 1798695315507, 9, NULL, '1a2ca986833723b85741654d645', NULL, NULL, NULL, 0, NULL, false, NULL, NULL, '{"team": "#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO perdure.sessions VALUES (2, 'desk/background:call_9b579cee6a7b366d7ca4533b', 'billing', 'finished', '{"team":"süd"}', 'desk', 9, 0, 1798695313474, 1798695314508, 2, NULL, '1a2ca98644c548be0a6e209f6d3', NULL, NULL, NULL, 0, NULL, false, NULL, 1, '{}');
INSERT INTO perdure.sessions VALUES (6, 'claim/call_be3745864ce7b615e974ea82', 'card', 'paused', '{}', 'claim', 3, 0, 1798695316530, 1798695316549, 1, NULL, '1a2ca986c450608ab0f79ef3c70', NULL, 'card', 'task', 0, NULL, false, NULL, 5, '{}');
INSERT INTO perdure.sessions VALUES (3, 'desk/background:call_9b579cee6a7b366d7ca4533b/call_9b579cee6a7b366d7ca4533b', 'card', 'finished', '{}', 'desk/background:call_9b579cee6a7b366d7ca4533b', 6, 0, 1798695313488, 1798695314503, 2, NULL, '1a2ca986447743d7808bab35310', NULL, NULL, NULL, 0, NULL, false, NULL, 1, '{}');
INSERT INTO perdure.sessions VALUES (5, 'claim', 'claim', 'paused', '{}', NULL, 14, 0, 1798695316511, 1798695316551, 3, NULL, '1a2ca986c47cacbbc86c32e603d', NULL, 'claim', 'k', 0, NULL, false, NULL, NULL, '{}');
INSERT INTO perdure.sessions VALUES (4, 'desk/background:call_5eb68ede1c8793a42d341d4b', 'billing', 'paused', '{"team":"süd"}', 'desk', 4, 0, 1798695315500, 1798695315500, 0, NULL, NULL, NULL, 'billing', 'background', 0, NULL, false, NULL, 1, '{}');
INSERT INTO perdure.sessions VALUES (7, 'nap', 'nap', 'waiting', '{}', NULL, 3, 0, 1798695316552, 1798695316558, 1, NULL, '1a2ca986c4eb5fa61fbe44ca215', 1798695376557, 'nap', 'a84d66801887ce8e', 0, NULL, false, NULL, NULL, '{}');
INSERT INTO perdure.sessions VALUES (8, 'queued', 'job', 'new', '{}', NULL, 0, 0, 1798695317098, 1798695317098, 0, NULL, NULL, 1798695317098, 'job', 'k', 0, NULL, false, NULL, NULL, '{}');
INSERT INTO perdure.sessions VALUES (9, 'crashed', 'job', 'running', '{}', NULL, 3, 0, 1798695317630, 1798695317682, 1, 'b3a583b8fefdb0ff.50033e478950', '1a2ca9870b2dc08d9dc0e82c138', 1798695317669, 'job', 'k', 0, '{"type":"tool_finished","call_id":"call_7f2ef51f90617d66ae71a432","name":"pay","content":"\"paid B2\"","duration_ms":1,"is_json":true,"at":1798695317685}', false, NULL, NULL, '{}');
INSERT INTO perdure.store VALUES (2, '80f0a160');
SELECT pg_catalog.setval('perdure.inbox_n_seq', 20, true);
SELECT pg_catalog.setval('perdure.requests_n_seq', 10, true);
SELECT pg_catalog.setval('perdure.runs_n_seq', 13, true);
SELECT pg_catalog.setval('perdure.sessions_n_seq', 9, true);
ALTER TABLE ONLY perdure.entries
    ADD CONSTRAINT entries_pkey PRIMARY KEY (session, seq);
ALTER TABLE ONLY perdure.followers
    ADD CONSTRAINT followers_pkey PRIMARY KEY (channel, pid);
ALTER TABLE ONLY perdure.inbox
    ADD CONSTRAINT inbox_pkey PRIMARY KEY (session, key);
ALTER TABLE ONLY perdure.labels
    ADD CONSTRAINT labels_pkey PRIMARY KEY (label, session);
ALTER TABLE ONLY perdure.media
    ADD CONSTRAINT media_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY perdure.media_uses
    ADD CONSTRAINT media_uses_pkey PRIMARY KEY (session, hash);
ALTER TABLE ONLY perdure.offers
    ADD CONSTRAINT offers_pkey PRIMARY KEY (token);
ALTER TABLE ONLY perdure.owners
    ADD CONSTRAINT owners_pkey PRIMARY KEY (name);
ALTER TABLE ONLY perdure.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (request);
ALTER TABLE ONLY perdure.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (at_ms, n);
ALTER TABLE ONLY perdure.reservations
    ADD CONSTRAINT reservations_pkey PRIMARY KEY (session, run_id);
ALTER TABLE ONLY perdure.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (n);
ALTER TABLE ONLY perdure.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY perdure.sessions
    ADD CONSTRAINT sessions_id_key UNIQUE (id);
ALTER TABLE ONLY perdure.sessions
    ADD CONSTRAINT sessions_pkey PRIMARY KEY (n);
ALTER TABLE ONLY perdure.snapshots
    ADD CONSTRAINT snapshots_pkey PRIMARY KEY (session);
ALTER TABLE ONLY perdure.unknown_calls
    ADD CONSTRAINT unknown_calls_pkey PRIMARY KEY (session, call_id);
ALTER TABLE ONLY perdure.usage_days
    ADD CONSTRAINT usage_days_pkey PRIMARY KEY (key, value, day, agent, model);
CREATE UNIQUE INDEX entries_by_key ON perdure.entries USING btree (session, key) WHERE (key IS NOT NULL);
CREATE INDEX inbox_by_due ON perdure.inbox USING btree (session, due_ms, n) WHERE (due_program IS NOT NULL);
CREATE INDEX inbox_by_type ON perdure.inbox USING btree (session, type);
CREATE INDEX labels_by_session ON perdure.labels USING btree (session);
CREATE INDEX media_uses_by_hash ON perdure.media_uses USING btree (hash);
CREATE INDEX receipts_by_age ON perdure.receipts USING btree (at);
CREATE INDEX requests_to_sum ON perdure.requests USING btree (n) WHERE (NOT is_summed);
CREATE INDEX runs_by_session ON perdure.runs USING btree (session, n);
CREATE INDEX runs_by_status ON perdure.runs USING btree (status, changed_ms, n) WHERE is_outermost;
CREATE INDEX runs_by_time ON perdure.runs USING btree (changed_ms, n) WHERE is_outermost;
CREATE INDEX sessions_by_due ON perdure.sessions USING btree (due_program, due_ms) WHERE (((parent IS NULL) OR (due_run = 'background'::text)) AND (due_ms IS NOT NULL));
CREATE INDEX sessions_by_parent ON perdure.sessions USING btree (parent, n) WHERE (parent IS NOT NULL);
CREATE INDEX sessions_by_root ON perdure.sessions USING btree (root) WHERE (root IS NOT NULL);
CREATE INDEX sessions_by_status ON perdure.sessions USING btree (status, n) WHERE (parent IS NULL);
CREATE INDEX sessions_in_background ON perdure.sessions USING btree (status) WHERE ((parent IS NOT NULL) AND (due_run = 'background'::text));
ALTER TABLE ONLY perdure.entries
    ADD CONSTRAINT entries_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.inbox
    ADD CONSTRAINT inbox_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.labels
    ADD CONSTRAINT labels_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.media_uses
    ADD CONSTRAINT media_uses_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.reservations
    ADD CONSTRAINT reservations_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.runs
    ADD CONSTRAINT runs_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.snapshots
    ADD CONSTRAINT snapshots_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.unknown_calls
    ADD CONSTRAINT unknown_calls_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
