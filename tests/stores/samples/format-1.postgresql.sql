-- A PostgreSQL store in format 1. Every later release must read it, so it is never changed.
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
CREATE FUNCTION perdure.acquire(_id text, _epoch text, _lease interval) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.append(_request text, _id text, _epoch text, _head integer, _taken text[], _status text, _total_tokens bigint, _updated_ms bigint, _snapshot bytea, _run_agent text, _keys text[], _bodies text[], _hashes text[], _files bytea[]) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.create_session(_request text, _id text, _agent text, _status text, _metadata text, _parent text, _total_tokens bigint, _created_ms bigint, _updated_ms bigint, _labels text[], _run_agent text, _keys text[], _bodies text[], _inbox_keys text[], _inbox_types text[], _inbox_agents text[], _inbox_bodies text[], _hashes text[], _files bytea[]) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.delete_session(_request text, _id text) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.is_held(_epoch text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN _epoch IS NOT NULL AND EXISTS (
        SELECT FROM perdure.owners
        WHERE name = split_part(_epoch, '.', 1)
            AND greatest(renewed, pg_postmaster_start_time()) + lease > clock_timestamp()
    );
END $$;
CREATE FUNCTION perdure.lock_session(_id text) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (SELECT n FROM perdure.sessions WHERE id = _id FOR NO KEY UPDATE);
END $$;
CREATE FUNCTION perdure.post(_request text, _id text, _key text, _type text, _agent text, _body text, _room integer, _hashes text[], _files bytea[]) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION perdure.renew(_owner text, _lease interval) RETURNS void
    LANGUAGE sql
    AS $$
    INSERT INTO perdure.owners VALUES (_owner, clock_timestamp(), _lease)
    ON CONFLICT (name) DO UPDATE SET renewed = clock_timestamp()
$$;
CREATE FUNCTION perdure.set_metadata(_id text, _metadata text, _labels text[]) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    _n bigint := perdure.lock_session(_id);
BEGIN
    IF _n IS NULL THEN RETURN 'missing'; END IF;
    UPDATE perdure.sessions SET metadata = _metadata WHERE n = _n;
    DELETE FROM perdure.labels WHERE session = _n;
    INSERT INTO perdure.labels SELECT unnest(_labels), _n;
    RETURN 'done';
END $$;
CREATE FUNCTION perdure.was_done(_request text) RETURNS boolean
    LANGUAGE sql STABLE
    AS $$
    SELECT EXISTS (SELECT FROM perdure.receipts WHERE request = _request)
$$;
CREATE FUNCTION perdure.withdraw(_request text, _id text, _key text) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE perdure.entries (
    session bigint NOT NULL,
    seq integer NOT NULL,
    key text,
    body text NOT NULL
);
CREATE TABLE perdure.inbox (
    n bigint NOT NULL,
    session bigint NOT NULL,
    key text NOT NULL,
    type text NOT NULL,
    agent text,
    body text NOT NULL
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
CREATE TABLE perdure.media (
    hash text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE perdure.media_uses (
    session bigint NOT NULL,
    hash text NOT NULL
);
CREATE TABLE perdure.owners (
    name text NOT NULL,
    renewed timestamp with time zone NOT NULL,
    lease interval NOT NULL
);
CREATE TABLE perdure.receipts (
    request text NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL
);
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
    run_agent text,
    quiet_since timestamp with time zone DEFAULT now() NOT NULL
)
WITH (fillfactor='70');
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
CREATE TABLE perdure.sweeps (
    agent text NOT NULL,
    at timestamp with time zone NOT NULL
);
INSERT INTO perdure.entries VALUES (1, 1, 'run:first', '{"type":"run_started","run_id":"first","agent":"support","message":{"role":"user","parts":[{"type":"media","media_type":"image/png","url":"perdure-media:cb67801ce2c03e5b232a14109b8b02aa75f54d879e79f2e848b839d17ba4d13d"}]},"at":1798201582209}');
INSERT INTO perdure.entries VALUES (1, 2, NULL, '{"type":"instructions_changed","text":"Help with orders.","at":1798201582213}');
INSERT INTO perdure.entries VALUES (1, 3, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"reasoning","text":"Hm.","native":{"field":"reasoning_content"}},{"type":"text","text":"Looking."},{"type":"tool_call","id":"call_062bcbe2fc7b9c564121e65c","name":"lookup","arguments":"{\"order\": \"A17\"}","provider_id":"call_0"}],"origin":"openai-chat:test-model"},"stop_reason":"ToolUse","usage":{"input_tokens":234,"output_tokens":11,"model":"openai-chat:test-model"},"duration_ms":5,"projected_tokens":1182,"overhead":177,"at":1798201582221}');
INSERT INTO perdure.entries VALUES (1, 4, NULL, '{"type":"tool_started","call_id":"call_062bcbe2fc7b9c564121e65c","name":"lookup","arguments":{"order":"A17"},"repeatable":true,"at":1798201582221}');
INSERT INTO perdure.entries VALUES (1, 5, NULL, '{"type":"values_changed","values":{"order":"A17"},"at":1798201582224}');
INSERT INTO perdure.entries VALUES (1, 6, NULL, '{"type":"tool_finished","call_id":"call_062bcbe2fc7b9c564121e65c","name":"lookup","content":"{\"order\":\"A17\",\"notes\":\"late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late \"}","duration_ms":1,"is_json":true,"at":1798201582224}');
INSERT INTO perdure.entries VALUES (1, 7, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"{\"refunded\": \"maybe\"}"}],"origin":"openai-chat:test-model"},"stop_reason":"Stop","usage":{"input_tokens":431,"output_tokens":2,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":374,"overhead":177,"at":1798201582227}');
INSERT INTO perdure.entries VALUES (1, 8, NULL, '{"type":"answer_rejected","message":{"role":"user","parts":[{"type":"text","text":"That answer is not valid: refunded: Input should be a valid boolean, unable to interpret input. Call final_answer."}]},"at":1798201582228}');
INSERT INTO perdure.entries VALUES (1, 9, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"{\"refunded\": false}"}],"origin":"openai-chat:test-model"},"stop_reason":"Stop","usage":{"input_tokens":484,"output_tokens":2,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":489,"overhead":177,"at":1798201582230}');
INSERT INTO perdure.entries VALUES (1, 10, NULL, '{"type":"run_ended","run_id":"first","status":"finished","answer":"{\"refunded\": false}","at":1798201582231}');
INSERT INTO perdure.entries VALUES (1, 11, NULL, '{"type":"steered","message":{"role":"user","parts":[{"type":"text","text":"Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. "}]},"at":1798201582241}');
INSERT INTO perdure.entries VALUES (1, 12, 'run:second', '{"type":"run_started","run_id":"second","agent":"support","message":{"role":"user","parts":[{"type":"text","text":"Refund A17"}]},"at":1798201582243}');
INSERT INTO perdure.entries VALUES (1, 13, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_aa09f46ab41be8b38fe4058c","name":"refund","arguments":"{\"order\": \"A17\"}","provider_id":"call_0"}],"origin":"openai-chat:test-model"},"stop_reason":"ToolUse","usage":{"input_tokens":592,"output_tokens":10,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":640,"overhead":177,"at":1798201582247}');
INSERT INTO perdure.entries VALUES (1, 14, NULL, '{"type":"approval_requested","call":{"id":"call_aa09f46ab41be8b38fe4058c","name":"refund","arguments":{"order":"A17"},"agent":"support"},"tool_version":"0305940336486742","at":1798201582247}');
INSERT INTO perdure.entries VALUES (1, 15, NULL, '{"type":"run_paused","run_id":"second","at":1798201582248}');
INSERT INTO perdure.entries VALUES (1, 16, 'decision:call_aa09f46ab41be8b38fe4058c', '{"type":"approval_decided","call_id":"call_aa09f46ab41be8b38fe4058c","approved":true,"by":"manager","at":1798201582256}');
INSERT INTO perdure.entries VALUES (1, 17, NULL, '{"type":"run_resumed","run_id":"second","at":1798201582262}');
INSERT INTO perdure.entries VALUES (1, 18, NULL, '{"type":"tool_started","call_id":"call_aa09f46ab41be8b38fe4058c","name":"refund","arguments":{"order":"A17"},"at":1798201582263}');
INSERT INTO perdure.entries VALUES (1, 19, NULL, '{"type":"tool_finished","call_id":"call_aa09f46ab41be8b38fe4058c","name":"refund","content":"refunded A17","at":1798201582264}');
INSERT INTO perdure.entries VALUES (1, 20, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"{\"refunded\": true}"}],"origin":"openai-chat:test-model"},"stop_reason":"Stop","usage":{"input_tokens":662,"output_tokens":2,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":634,"overhead":177,"at":1798201582266}');
INSERT INTO perdure.entries VALUES (1, 21, NULL, '{"type":"run_ended","run_id":"second","status":"finished","answer":"{\"refunded\": true}","at":1798201582267}');
INSERT INTO perdure.entries VALUES (1, 22, NULL, '{"type":"edited","max_messages":50,"at":1798201582276}');
INSERT INTO perdure.entries VALUES (1, 23, 'run:third', '{"type":"run_started","run_id":"third","agent":"support","message":{"role":"user","parts":[{"type":"text","text":"Refund B2"}]},"at":1798201582281}');
INSERT INTO perdure.entries VALUES (1, 24, NULL, '{"type":"context_overflowed","model":"openai-chat:test-model","context_window":8000,"projected_tokens":692,"at":1798201582283}');
INSERT INTO perdure.entries VALUES (1, 25, NULL, '{"type":"compacted","messages":[{"role":"user","parts":[{"type":"text","text":"Summary of the earlier conversation, which has been removed to save room:\n\nA17 was refunded."}],"origin":"perdure.summary"},[13,0],[19,0],[20,0],[23,0]],"strategy":"summarise","tokens_before":692,"tokens_after":166,"usage":[{"input_tokens":457,"output_tokens":3,"model":"openai-chat:test-model"}],"at":1798201582286}');
INSERT INTO perdure.entries VALUES (1, 26, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_3590640039540704c13a3ec6","name":"refund","arguments":"{\"order\": \"B2\"}","provider_id":"call_0"}],"origin":"openai-chat:test-model"},"stop_reason":"ToolUse","usage":{"input_tokens":315,"output_tokens":10,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":166,"context_window":8000,"overhead":177,"at":1798201582288}');
INSERT INTO perdure.entries VALUES (1, 27, NULL, '{"type":"approval_requested","call":{"id":"call_3590640039540704c13a3ec6","name":"refund","arguments":{"order":"B2"},"agent":"support"},"tool_version":"0305940336486742","at":1798201582288}');
INSERT INTO perdure.entries VALUES (1, 28, NULL, '{"type":"run_paused","run_id":"third","at":1798201582289}');
INSERT INTO perdure.entries VALUES (2, 1, 'run:1', '{"type":"run_started","run_id":"1","agent":"lookup","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"C3\"}"}]},"at":1798201582298}');
INSERT INTO perdure.entries VALUES (2, 2, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_26b8f1f0907944e4ebbc6099","name":"lookup","arguments":"{\"order\":\"C3\"}"}]},"stop_reason":"ToolUse","usage":{"model":"step:lookup","cost":0.0},"projected_tokens":67,"context_window":1099511627776,"overhead":58,"at":1798201582299}');
INSERT INTO perdure.entries VALUES (2, 3, NULL, '{"type":"tool_started","call_id":"call_26b8f1f0907944e4ebbc6099","name":"lookup","arguments":{"order":"C3"},"repeatable":true,"at":1798201582299}');
INSERT INTO perdure.entries VALUES (2, 6, NULL, '{"type":"model_replied","message":{"role":"assistant","parts":[]},"stop_reason":"Stop","usage":{"model":"step:lookup","cost":0.0},"projected_tokens":206,"context_window":1099511627776,"overhead":58,"at":1798201582301}');
INSERT INTO perdure.entries VALUES (2, 4, NULL, '{"type":"values_changed","values":{"order":"C3"},"at":1798201582300}');
INSERT INTO perdure.entries VALUES (2, 5, NULL, '{"type":"tool_finished","call_id":"call_26b8f1f0907944e4ebbc6099","name":"lookup","content":"{\"value\":{\"order\":\"C3\",\"notes\":\"late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late \"}}","at":1798201582300}');
INSERT INTO perdure.entries VALUES (2, 7, NULL, '{"type":"run_ended","run_id":"1","status":"finished","at":1798201582302}');
INSERT INTO perdure.inbox VALUES (8, 1, 'run:fourth', 'run_started', 'support', '{"type":"run_started","run_id":"fourth","agent":"support","message":{"role":"user","parts":[{"type":"text","text":"Thanks"}]},"at":1798201582304}');
INSERT INTO perdure.inbox VALUES (9, 1, 'interrupt:1', 'interrupt', NULL, '{"type":"interrupt","run_id":"second","at":1798201582314}');
INSERT INTO perdure.labels VALUES ('89a5b5097248ec556a24d37aaf1b405f', 1);
INSERT INTO perdure.labels VALUES ('e3f3aa0d6e9490001c8bc5c875b6740b', 2);
INSERT INTO perdure.media VALUES ('cb67801ce2c03e5b232a14109b8b02aa75f54d879e79f2e848b839d17ba4d13d', '\x89504e470d0a1a0a000102030405060708090a0b0c0d0e0f');
INSERT INTO perdure.media_uses VALUES (1, 'cb67801ce2c03e5b232a14109b8b02aa75f54d879e79f2e848b839d17ba4d13d');
INSERT INTO perdure.owners VALUES ('7bad06898fedba9a', '2026-12-25 12:26:22.204982+00', '00:00:10');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2695cc5d216f9b3c7fa', '2026-12-25 12:26:22.18698+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa270e3b605ed236526f2', '2026-12-25 12:26:22.192638+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa29b6772b77657525179', '2026-12-25 12:26:22.235594+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa29c4385a62026de3760', '2026-12-25 12:26:22.237093+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2acd75a517299990b71', '2026-12-25 12:26:22.252835+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2c0d901eb9a339de6e1', '2026-12-25 12:26:22.27241+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2c5c04e08109c6ef9b6', '2026-12-25 12:26:22.277985+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2d547922e4afa0c8670', '2026-12-25 12:26:22.293461+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2d630dad7bce24a0f70', '2026-12-25 12:26:22.294706+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2e08c87909a6a2cc846', '2026-12-25 12:26:22.305144+00');
INSERT INTO perdure.receipts VALUES ('1a2ad2aa2eae25c9703b1af69c2', '2026-12-25 12:26:22.315638+00');
INSERT INTO perdure.sessions VALUES (1, 'ticket-42', 'support', 'paused', '{"team":"süd"}', NULL, 28, 3215, 1798201582122, 1798201582289, 8, NULL, '1a2ad2aa2d1dee1ed66fc76121e', 'support', '2026-12-25 12:26:22.315638+00');
INSERT INTO perdure.sessions VALUES (2, 'ticket-42/step:step', 'lookup', 'finished', '{"idempotency_key":"call_30b66f4acfbd2baba92fc2a7"}', 'ticket-42', 7, 0, 1798201582292, 1798201582302, 1, NULL, '1a2ad2aa2deabfc4cc2e6a6f0b1', 'lookup', '2026-12-25 12:26:22.302654+00');
INSERT INTO perdure.store VALUES (1, '67bb3d05');
SELECT pg_catalog.setval('perdure.inbox_n_seq', 9, true);
SELECT pg_catalog.setval('perdure.sessions_n_seq', 2, true);
ALTER TABLE ONLY perdure.entries
    ADD CONSTRAINT entries_pkey PRIMARY KEY (session, seq);
ALTER TABLE ONLY perdure.inbox
    ADD CONSTRAINT inbox_pkey PRIMARY KEY (session, key);
ALTER TABLE ONLY perdure.labels
    ADD CONSTRAINT labels_pkey PRIMARY KEY (label, session);
ALTER TABLE ONLY perdure.media
    ADD CONSTRAINT media_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY perdure.media_uses
    ADD CONSTRAINT media_uses_pkey PRIMARY KEY (session, hash);
ALTER TABLE ONLY perdure.owners
    ADD CONSTRAINT owners_pkey PRIMARY KEY (name);
ALTER TABLE ONLY perdure.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (request);
ALTER TABLE ONLY perdure.sessions
    ADD CONSTRAINT sessions_id_key UNIQUE (id);
ALTER TABLE ONLY perdure.sessions
    ADD CONSTRAINT sessions_pkey PRIMARY KEY (n);
ALTER TABLE ONLY perdure.snapshots
    ADD CONSTRAINT snapshots_pkey PRIMARY KEY (session);
ALTER TABLE ONLY perdure.sweeps
    ADD CONSTRAINT sweeps_pkey PRIMARY KEY (agent);
CREATE UNIQUE INDEX entries_by_key ON perdure.entries USING btree (session, key) WHERE (key IS NOT NULL);
CREATE INDEX labels_by_session ON perdure.labels USING btree (session);
CREATE INDEX media_uses_by_hash ON perdure.media_uses USING btree (hash);
CREATE INDEX receipts_by_age ON perdure.receipts USING btree (at);
CREATE INDEX sessions_by_parent ON perdure.sessions USING btree (parent, n) WHERE (parent IS NOT NULL);
CREATE INDEX sessions_by_status ON perdure.sessions USING btree (status, n) WHERE (parent IS NULL);
ALTER TABLE ONLY perdure.entries
    ADD CONSTRAINT entries_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.inbox
    ADD CONSTRAINT inbox_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.labels
    ADD CONSTRAINT labels_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.media_uses
    ADD CONSTRAINT media_uses_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY perdure.snapshots
    ADD CONSTRAINT snapshots_session_fkey FOREIGN KEY (session) REFERENCES perdure.sessions(n) ON DELETE CASCADE;
