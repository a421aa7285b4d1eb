-- A process of format 1 writes through these functions, and checks the format only when it connects.
DO $$
DECLARE
    f record;
BEGIN
    FOR f IN
        SELECT proname, pg_get_function_arguments(oid) AS arguments, pg_get_function_result(oid) AS result FROM pg_proc
        WHERE pronamespace = 'perdure'::regnamespace AND proname IN (
            'create_session', 'set_metadata', 'delete_session', 'post', 'withdraw', 'renew', 'acquire', 'append'
        )
    LOOP
        EXECUTE format(
            'CREATE OR REPLACE FUNCTION perdure.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L', f.proname, f.arguments, f.result,
            'BEGIN RAISE ''it has a newer format than this program writes, so upgrade perdure''; END'
        );
    END LOOP;
END $$;

ALTER TABLE perdure.sessions
    -- The run that a session will work on next, and from when. Only outermost sessions are scheduled.
    ADD due_ms bigint,
    ADD due_program text,
    ADD due_run text,
    ADD claimed_until bigint NOT NULL DEFAULT 0,
    ADD follows_crash boolean NOT NULL DEFAULT false;  -- of the lease, for an owner that has to ask for it twice
CREATE INDEX sessions_by_due ON perdure.sessions (due_program, due_ms) WHERE parent IS NULL AND due_ms IS NOT NULL;

-- A process of format 1 can write no more, so it counts as crashed.
UPDATE perdure.sessions SET epoch = '' WHERE epoch IS NOT NULL;

-- The run that an item asks for. One that may wake a parked run has only a time.
ALTER TABLE perdure.inbox DROP agent, ADD due_ms bigint, ADD due_program text, ADD due_run text;
CREATE INDEX inbox_by_type ON perdure.inbox (session, type);
CREATE INDEX inbox_by_due ON perdure.inbox (session, due_ms, n) WHERE due_program IS NOT NULL;

CREATE TABLE perdure.reservations (
    session bigint REFERENCES perdure.sessions ON DELETE CASCADE,
    run_id text,
    token text NOT NULL,
    owner text NOT NULL,
    PRIMARY KEY (session, run_id)
);
CREATE TABLE perdure.offers (token text PRIMARY KEY, owner text NOT NULL, programs text[] NOT NULL);
