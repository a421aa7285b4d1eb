-- Who may work on a session: leases, reservations, claims and workers' offers.

-- Nobody can renew while the server is down, so its start counts as a renewal for everyone.
CREATE OR REPLACE VIEW perdure.live_owners AS
SELECT name FROM perdure.owners WHERE greatest(renewed, pg_postmaster_start_time()) + lease > clock_timestamp();

-- Takes a lease's epoch, or an owner's name.
CREATE OR REPLACE FUNCTION perdure.is_held(_epoch text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF _epoch IS NULL THEN RETURN false; END IF;
    RETURN EXISTS (SELECT FROM perdure.live_owners WHERE name = split_part(_epoch, '.', 1));
END $$;

-- Does nothing for an owner that has more than half of its term left, so as not to make its writes queue for one row.
CREATE OR REPLACE FUNCTION perdure.keep_alive(_owner text, _lease interval) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM perdure.owners WHERE name = _owner AND renewed + lease / 2 > clock_timestamp()) THEN
        INSERT INTO perdure.owners VALUES (_owner, clock_timestamp(), _lease)
        ON CONFLICT (name) DO UPDATE SET renewed = clock_timestamp();
    END IF;
END $$;

CREATE OR REPLACE FUNCTION perdure.renew(_format integer, _owner text, _lease interval) RETURNS void LANGUAGE sql AS $$
    SELECT perdure.begin_write(_format);
    INSERT INTO perdure.owners VALUES (_owner, clock_timestamp(), _lease)
    ON CONFLICT (name) DO UPDATE SET renewed = clock_timestamp()
$$;

CREATE OR REPLACE FUNCTION perdure.acquire(_format integer, _id text, _epoch text, _lease interval)
RETURNS text LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION perdure.reserve_in(_n bigint, _run text, _token text, _owner text, _lease interval)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM perdure.keep_alive(_owner, _lease);
    INSERT INTO perdure.reservations AS old VALUES (_n, _run, _token, _owner)
    ON CONFLICT (session, run_id) DO UPDATE SET token = _token, owner = _owner
    WHERE old.token = _token OR NOT perdure.is_held(old.owner);
    RETURN CASE WHEN FOUND THEN 'done' ELSE 'unchanged' END;
END $$;

CREATE OR REPLACE FUNCTION perdure.reserve(
    _format integer, _id text, _run text, _token text, _owner text, _lease interval
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := perdure.lock_session(_format, _id);
BEGIN
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    RETURN perdure.reserve_in(_n, _run, _token, _owner, _lease);
END $$;

CREATE OR REPLACE FUNCTION perdure.offer(_format integer, _token text, _programs text[], _owner text, _lease interval)
RETURNS void LANGUAGE sql AS $$
    SELECT perdure.begin_write(_format), perdure.keep_alive(_owner, _lease);
    INSERT INTO perdure.offers VALUES (_token, _owner, _programs)
    ON CONFLICT (token) DO UPDATE SET owner = _owner, programs = _programs
$$;

-- Returns whether a scheduler should hear of it. A lease that was not let go keeps an epoch that names no owner.
CREATE OR REPLACE FUNCTION perdure.end_hold(
    _format integer, _kind text, _token text, _id text, _run text, _was_let_go boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION perdure.postpone(_format integer, _id text, _until_ms bigint)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM perdure.begin_write(_format);
    UPDATE perdure.sessions SET claimed_until = _until_ms WHERE id = _id;
    RETURN CASE WHEN FOUND THEN 'done' ELSE 'missing' END;
END $$;

-- The settings keep it on the index, even with a plan that was made while the table was small.
CREATE OR REPLACE FUNCTION perdure.claim(
    _format integer, _programs text[], _from_ms bigint, _now_ms bigint, _until_ms bigint, _limit integer, _skipped text[]
) RETURNS SETOF perdure.sessions LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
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

CREATE OR REPLACE FUNCTION perdure.next_due_ms(_programs text[], _now_ms bigint) RETURNS bigint LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT min(first.due_ms) FROM unnest(_programs) AS program, LATERAL (
            SELECT due_ms FROM perdure.sessions WHERE (parent IS NULL OR due_run = 'background')
                AND due_program = program AND due_ms > _now_ms
            ORDER BY due_ms LIMIT 1
        ) first
    );
END $$;

CREATE OR REPLACE FUNCTION perdure.tick(
    _format integer, _request text, _name text, _before_ms bigint, _plan text, _through_ms bigint, _fired_ms bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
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
