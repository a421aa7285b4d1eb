-- Runs and usage are recorded in the transaction of the entries that they come from.

-- If each commit added to its tenant's row of usage_days, all of a tenant's commits would queue for that row. So one
-- commit in a few hundred adds them all, unless another is already doing so.
CREATE OR REPLACE FUNCTION perdure.sum_requests() RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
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

-- _changes is a list of RunChange.
CREATE OR REPLACE FUNCTION perdure.record_runs(_n bigint, _changes jsonb, _is_imported boolean)
RETURNS void LANGUAGE plpgsql AS $$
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
