-- A SQLite store in format 1. Every later release must read it, so it is never changed.
PRAGMA application_id = 1347568725;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE entries (
    session INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    key TEXT,
    body TEXT NOT NULL,
    UNIQUE (session, seq)
);
INSERT INTO "entries" VALUES(1,1,'run:first','{"type":"run_started","run_id":"first","agent":"support","message":{"role":"user","parts":[{"type":"media","media_type":"image/png","url":"perdure-media:cb67801ce2c03e5b232a14109b8b02aa75f54d879e79f2e848b839d17ba4d13d"}]},"at":1798201580968}');
INSERT INTO "entries" VALUES(1,2,NULL,'{"type":"instructions_changed","text":"Help with orders.","at":1798201580968}');
INSERT INTO "entries" VALUES(1,3,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"reasoning","text":"Hm.","native":{"field":"reasoning_content"}},{"type":"text","text":"Looking."},{"type":"tool_call","id":"call_d462bbf2e651e38f641f2e52","name":"lookup","arguments":"{\"order\": \"A17\"}","provider_id":"call_0"}],"origin":"openai-chat:test-model"},"stop_reason":"ToolUse","usage":{"input_tokens":234,"output_tokens":11,"model":"openai-chat:test-model"},"duration_ms":4,"projected_tokens":1182,"overhead":177,"at":1798201580973}');
INSERT INTO "entries" VALUES(1,4,NULL,'{"type":"tool_started","call_id":"call_d462bbf2e651e38f641f2e52","name":"lookup","arguments":{"order":"A17"},"repeatable":true,"at":1798201580974}');
INSERT INTO "entries" VALUES(1,5,NULL,'{"type":"values_changed","values":{"order":"A17"},"at":1798201580985}');
INSERT INTO "entries" VALUES(1,6,NULL,'{"type":"tool_finished","call_id":"call_d462bbf2e651e38f641f2e52","name":"lookup","content":"{\"order\":\"A17\",\"notes\":\"late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late \"}","duration_ms":11,"is_json":true,"at":1798201580985}');
INSERT INTO "entries" VALUES(1,7,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"{\"refunded\": \"maybe\"}"}],"origin":"openai-chat:test-model"},"stop_reason":"Stop","usage":{"input_tokens":431,"output_tokens":2,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":374,"overhead":177,"at":1798201580987}');
INSERT INTO "entries" VALUES(1,8,NULL,'{"type":"answer_rejected","message":{"role":"user","parts":[{"type":"text","text":"That answer is not valid: refunded: Input should be a valid boolean, unable to interpret input. Call final_answer."}]},"at":1798201580988}');
INSERT INTO "entries" VALUES(1,9,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"{\"refunded\": false}"}],"origin":"openai-chat:test-model"},"stop_reason":"Stop","usage":{"input_tokens":484,"output_tokens":2,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":489,"overhead":177,"at":1798201580989}');
INSERT INTO "entries" VALUES(1,10,NULL,'{"type":"run_ended","run_id":"first","status":"finished","answer":"{\"refunded\": false}","at":1798201580989}');
INSERT INTO "entries" VALUES(1,11,NULL,'{"type":"steered","message":{"role":"user","parts":[{"type":"text","text":"Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. Be brief. "}]},"at":1798201580993}');
INSERT INTO "entries" VALUES(1,12,'run:second','{"type":"run_started","run_id":"second","agent":"support","message":{"role":"user","parts":[{"type":"text","text":"Refund A17"}]},"at":1798201580993}');
INSERT INTO "entries" VALUES(1,13,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_4270f3c477a44a5134f59d9a","name":"refund","arguments":"{\"order\": \"A17\"}","provider_id":"call_0"}],"origin":"openai-chat:test-model"},"stop_reason":"ToolUse","usage":{"input_tokens":592,"output_tokens":10,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":640,"overhead":177,"at":1798201580995}');
INSERT INTO "entries" VALUES(1,14,NULL,'{"type":"approval_requested","call":{"id":"call_4270f3c477a44a5134f59d9a","name":"refund","arguments":{"order":"A17"},"agent":"support"},"tool_version":"0305940336486742","at":1798201580995}');
INSERT INTO "entries" VALUES(1,15,NULL,'{"type":"run_paused","run_id":"second","at":1798201580995}');
INSERT INTO "entries" VALUES(1,16,'decision:call_4270f3c477a44a5134f59d9a','{"type":"approval_decided","call_id":"call_4270f3c477a44a5134f59d9a","approved":true,"by":"manager","at":1798201580998}');
INSERT INTO "entries" VALUES(1,17,NULL,'{"type":"run_resumed","run_id":"second","at":1798201580999}');
INSERT INTO "entries" VALUES(1,18,NULL,'{"type":"tool_started","call_id":"call_4270f3c477a44a5134f59d9a","name":"refund","arguments":{"order":"A17"},"at":1798201580999}');
INSERT INTO "entries" VALUES(1,19,NULL,'{"type":"tool_finished","call_id":"call_4270f3c477a44a5134f59d9a","name":"refund","content":"refunded A17","at":1798201581000}');
INSERT INTO "entries" VALUES(1,20,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"{\"refunded\": true}"}],"origin":"openai-chat:test-model"},"stop_reason":"Stop","usage":{"input_tokens":662,"output_tokens":2,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":634,"overhead":177,"at":1798201581002}');
INSERT INTO "entries" VALUES(1,21,NULL,'{"type":"run_ended","run_id":"second","status":"finished","answer":"{\"refunded\": true}","at":1798201581002}');
INSERT INTO "entries" VALUES(1,22,NULL,'{"type":"edited","max_messages":50,"at":1798201581005}');
INSERT INTO "entries" VALUES(1,23,'run:third','{"type":"run_started","run_id":"third","agent":"support","message":{"role":"user","parts":[{"type":"text","text":"Refund B2"}]},"at":1798201581007}');
INSERT INTO "entries" VALUES(1,24,NULL,'{"type":"context_overflowed","model":"openai-chat:test-model","context_window":8000,"projected_tokens":692,"at":1798201581010}');
INSERT INTO "entries" VALUES(1,25,NULL,'{"type":"compacted","messages":[{"role":"user","parts":[{"type":"text","text":"Summary of the earlier conversation, which has been removed to save room:\n\nA17 was refunded."}],"origin":"perdure.summary"},[13,0],[19,0],[20,0],[23,0]],"strategy":"summarise","tokens_before":692,"tokens_after":166,"usage":[{"input_tokens":457,"output_tokens":3,"model":"openai-chat:test-model"}],"at":1798201581012}');
INSERT INTO "entries" VALUES(1,26,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_bc59373bba98b17d3e6bce4c","name":"refund","arguments":"{\"order\": \"B2\"}","provider_id":"call_0"}],"origin":"openai-chat:test-model"},"stop_reason":"ToolUse","usage":{"input_tokens":315,"output_tokens":10,"model":"openai-chat:test-model"},"duration_ms":1,"projected_tokens":166,"context_window":8000,"overhead":177,"at":1798201581013}');
INSERT INTO "entries" VALUES(1,27,NULL,'{"type":"approval_requested","call":{"id":"call_bc59373bba98b17d3e6bce4c","name":"refund","arguments":{"order":"B2"},"agent":"support"},"tool_version":"0305940336486742","at":1798201581013}');
INSERT INTO "entries" VALUES(1,28,NULL,'{"type":"run_paused","run_id":"third","at":1798201581014}');
INSERT INTO "entries" VALUES(2,1,'run:1','{"type":"run_started","run_id":"1","agent":"lookup","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"C3\"}"}]},"at":1798201581020}');
INSERT INTO "entries" VALUES(2,2,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_32cc7b1f072993b2e6dec432","name":"lookup","arguments":"{\"order\":\"C3\"}"}]},"stop_reason":"ToolUse","usage":{"model":"step:lookup","cost":0.0},"projected_tokens":67,"context_window":1099511627776,"overhead":58,"at":1798201581021}');
INSERT INTO "entries" VALUES(2,3,NULL,'{"type":"tool_started","call_id":"call_32cc7b1f072993b2e6dec432","name":"lookup","arguments":{"order":"C3"},"repeatable":true,"at":1798201581021}');
INSERT INTO "entries" VALUES(2,4,NULL,'{"type":"values_changed","values":{"order":"C3"},"at":1798201581022}');
INSERT INTO "entries" VALUES(2,5,NULL,'{"type":"tool_finished","call_id":"call_32cc7b1f072993b2e6dec432","name":"lookup","content":"{\"value\":{\"order\":\"C3\",\"notes\":\"late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late late \"}}","at":1798201581022}');
INSERT INTO "entries" VALUES(2,6,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[]},"stop_reason":"Stop","usage":{"model":"step:lookup","cost":0.0},"projected_tokens":206,"context_window":1099511627776,"overhead":58,"at":1798201581022}');
INSERT INTO "entries" VALUES(2,7,NULL,'{"type":"run_ended","run_id":"1","status":"finished","at":1798201581022}');
CREATE TABLE inbox (
    n INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    key TEXT NOT NULL,
    type TEXT NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (session, key)
);
INSERT INTO "inbox" VALUES(1,1,'run:fourth','run_started','{"type":"run_started","run_id":"fourth","agent":"support","message":{"role":"user","parts":[{"type":"text","text":"Thanks"}]},"at":1798201581024}');
INSERT INTO "inbox" VALUES(2,1,'interrupt:1','interrupt','{"type":"interrupt","run_id":"second","at":1798201581026}');
CREATE TABLE labels (
    label TEXT NOT NULL,
    session INTEGER NOT NULL,
    PRIMARY KEY (label, session)
) WITHOUT ROWID;
INSERT INTO "labels" VALUES('89a5b5097248ec556a24d37aaf1b405f',1);
INSERT INTO "labels" VALUES('64c72ef4a1c808826939fc74d344062c',2);
CREATE TABLE media (hash TEXT PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO "media" VALUES('cb67801ce2c03e5b232a14109b8b02aa75f54d879e79f2e848b839d17ba4d13d',X'89504E470D0A1A0A000102030405060708090A0B0C0D0E0F');
CREATE TABLE media_uses (
    session INTEGER NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (session, hash)
) WITHOUT ROWID;
INSERT INTO "media_uses" VALUES(1,'cb67801ce2c03e5b232a14109b8b02aa75f54d879e79f2e848b839d17ba4d13d');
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
INSERT INTO "sessions" VALUES(1,'ticket-42','support','paused','{"team":"süd"}',NULL,28,3215,1798201580955,1798201581014,8,NULL);
INSERT INTO "sessions" VALUES(2,'ticket-42/step:step','lookup','finished','{"idempotency_key":"call_1518ea87543fb57192b716c4"}','ticket-42',7,0,1798201581018,1798201581022,1,NULL);
CREATE TABLE snapshots (session INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE INDEX sessions_by_parent ON sessions (parent);
CREATE INDEX sessions_by_status ON sessions (parent, status);
CREATE INDEX labels_by_session ON labels (session);
CREATE UNIQUE INDEX entries_by_key ON entries (session, key) WHERE key IS NOT NULL;
CREATE INDEX media_uses_by_hash ON media_uses (hash)
;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('sessions',2);
COMMIT;
