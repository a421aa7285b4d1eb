-- Each write is one call, so it takes one round trip and a client that freezes holds no lock.
-- Each may be sent twice, and then answers as it did the first time. Arguments start with an underscore.

CREATE FUNCTION perdure.was_done(_request text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM perdure.receipts WHERE request = _request)
$$;

CREATE FUNCTION perdure.lock_session(_id text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT n FROM perdure.sessions WHERE id = _id FOR NO KEY UPDATE);
END $$;

CREATE FUNCTION perdure.add_media(_n bigint, _hashes text[], _files bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _hashes IS NOT NULL THEN
        -- The table lock that this takes keeps delete_session from removing a file that it finds already there.
        INSERT INTO perdure.media SELECT * FROM unnest(_hashes, _files) ORDER BY 1 ON CONFLICT DO NOTHING;
        INSERT INTO perdure.media_uses SELECT _n, unnest(_hashes) ON CONFLICT DO NOTHING;
    END IF;
END $$;

CREATE FUNCTION perdure.create_session(
    _request text, _id text, _agent text, _status text, _metadata text, _parent text, _total_tokens bigint,
    _created_ms bigint, _updated_ms bigint, _labels text[], _run_agent text, _keys text[], _bodies text[],
    _inbox_keys text[], _inbox_types text[], _inbox_agents text[], _inbox_bodies text[], _hashes text[], _files bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _n bigint;
BEGIN
    INSERT INTO perdure.sessions
        (id, agent, status, metadata, parent, head, total_tokens, created_ms, updated_ms, run_agent)
    VALUES (
        _id, _agent, _status, _metadata, _parent, coalesce(cardinality(_bodies), 0), _total_tokens, _created_ms,
        _updated_ms, _run_agent
    ) ON CONFLICT (id) DO NOTHING RETURNING n INTO _n;
    IF _n IS NULL THEN
        RETURN perdure.was_done(_request);
    END IF;
    INSERT INTO perdure.labels SELECT unnest(_labels), _n;
    INSERT INTO perdure.entries SELECT _n, i, key, body FROM unnest(_keys, _bodies) WITH ORDINALITY AS e (key, body, i);
    INSERT INTO perdure.inbox (session, key, type, agent, body)
    SELECT _n, * FROM unnest(_inbox_keys, _inbox_types, _inbox_agents, _inbox_bodies);
    PERFORM perdure.add_media(_n, _hashes, _files);
    INSERT INTO perdure.receipts VALUES (_request) ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

CREATE FUNCTION perdure.set_metadata(_id text, _metadata text, _labels text[]) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_id);
BEGIN
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    UPDATE perdure.sessions SET metadata = _metadata WHERE n = _n;
    DELETE FROM perdure.labels WHERE session = _n;
    INSERT INTO perdure.labels SELECT unnest(_labels), _n;
    RETURN 'done';
END $$;

CREATE FUNCTION perdure.delete_session(_request text, _id text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_id);
    _family bigint[];
    _hashes text[];
BEGIN
    IF perdure.was_done(_request) THEN RETURN 'done'; END IF;
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    WITH RECURSIVE family AS (
        SELECT _n AS n, _id AS id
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

CREATE FUNCTION perdure.post(
    _request text, _id text, _key text, _type text, _agent text, _body text, _room integer, _hashes text[],
    _files bytea[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_id);
BEGIN
    IF perdure.was_done(_request) THEN RETURN 'done'; END IF;
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    IF EXISTS (SELECT FROM perdure.inbox WHERE session = _n AND key = _key)
        OR EXISTS (SELECT FROM perdure.entries WHERE session = _n AND key = _key) THEN RETURN 'unchanged'; END IF;
    IF (SELECT count(*) FROM perdure.inbox WHERE session = _n) >= _room THEN RETURN 'full'; END IF;
    INSERT INTO perdure.inbox (session, key, type, agent, body) VALUES (_n, _key, _type, _agent, _body);
    PERFORM perdure.add_media(_n, _hashes, _files);
    UPDATE perdure.sessions SET inbox_version = inbox_version + 1, quiet_since = now() WHERE n = _n;
    INSERT INTO perdure.receipts VALUES (_request);
    RETURN 'done';
END $$;

CREATE FUNCTION perdure.withdraw(_request text, _id text, _key text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_id);
BEGIN
    IF perdure.was_done(_request) THEN RETURN 'done'; END IF;
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    DELETE FROM perdure.inbox WHERE session = _n AND key = _key;
    IF NOT FOUND THEN RETURN 'unchanged'; END IF;
    UPDATE perdure.sessions SET inbox_version = inbox_version + 1 WHERE n = _n;
    INSERT INTO perdure.receipts VALUES (_request);
    RETURN 'done';
END $$;

-- Nobody can renew while the server is down, so its start counts as a renewal for everyone.
CREATE FUNCTION perdure.is_held(_epoch text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN _epoch IS NOT NULL AND EXISTS (
        SELECT FROM perdure.owners
        WHERE name = split_part(_epoch, '.', 1)
            AND greatest(renewed, pg_postmaster_start_time()) + lease > clock_timestamp()
    );
END $$;

CREATE FUNCTION perdure.renew(_owner text, _lease interval) RETURNS void LANGUAGE sql AS $$
    INSERT INTO perdure.owners VALUES (_owner, clock_timestamp(), _lease)
    ON CONFLICT (name) DO UPDATE SET renewed = clock_timestamp()
$$;

CREATE FUNCTION perdure.acquire(_id text, _epoch text, _lease interval) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _owner text := split_part(_epoch, '.', 1);
    _now text;
BEGIN
    SELECT epoch INTO _now FROM perdure.sessions WHERE id = _id;  -- no lock yet: those who only wait write nothing
    IF _now != _epoch AND perdure.is_held(_now) THEN RETURN 'unchanged'; END IF;
    SELECT epoch INTO _now FROM perdure.sessions WHERE id = _id FOR NO KEY UPDATE;
    IF NOT FOUND THEN RETURN 'missing'; END IF;
    IF _now != _epoch AND perdure.is_held(_now) THEN RETURN 'unchanged'; END IF;
    IF NOT EXISTS (SELECT FROM perdure.owners WHERE name = _owner AND renewed + lease / 2 > clock_timestamp()) THEN
        PERFORM perdure.renew(_owner, _lease);
    END IF;
    UPDATE perdure.sessions SET epoch = _epoch WHERE id = _id;
    RETURN 'done';
END $$;

-- Returns the inbox version, or null if the writer is stale.
CREATE FUNCTION perdure.append(
    _request text, _id text, _epoch text, _head integer, _taken text[], _status text, _total_tokens bigint,
    _updated_ms bigint, _snapshot bytea, _run_agent text, _keys text[], _bodies text[], _hashes text[], _files bytea[]
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    s record;
BEGIN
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
        updated_ms = _updated_ms, last_commit = _request, run_agent = coalesce(_run_agent, run_agent),
        quiet_since = now()
    WHERE n = s.n;
    INSERT INTO perdure.entries
    SELECT s.n, _head + i, key, body FROM unnest(_keys, _bodies) WITH ORDINALITY AS e (key, body, i);
    PERFORM perdure.add_media(s.n, _hashes, _files);
    IF _snapshot IS NOT NULL THEN
        INSERT INTO perdure.snapshots VALUES (s.n, _snapshot) ON CONFLICT (session) DO UPDATE SET body = _snapshot;
    END IF;
    RETURN s.inbox_version;
END $$;
