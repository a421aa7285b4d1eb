-- A SQLite store in format 2. Every later release must read it, so it is never changed.
PRAGMA application_id = 1347568725;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE entries (
    session INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    key TEXT,
    body TEXT NOT NULL,
    UNIQUE (session, seq)
);
INSERT INTO "entries" VALUES(1,1,'run:0d3a2dbab63cf3a3','{"type":"run_started","run_id":"0d3a2dbab63cf3a3","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Wire A17"}]},"at":1798695308668}');
INSERT INTO "entries" VALUES(1,2,NULL,'{"type":"input_checked","input":[1,0],"at":1798695308673}');
INSERT INTO "entries" VALUES(1,3,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_00c9fc220f19d87cdbe1188d","name":"transfer_to_billing","arguments":"{}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":58,"overhead":51,"at":1798695308674}');
INSERT INTO "entries" VALUES(1,4,NULL,'{"type":"tool_started","call_id":"call_00c9fc220f19d87cdbe1188d","name":"transfer_to_billing","arguments":{},"repeatable":true,"at":1798695308674}');
INSERT INTO "entries" VALUES(1,5,NULL,'{"type":"tool_finished","call_id":"call_00c9fc220f19d87cdbe1188d","name":"transfer_to_billing","content":"Transferred. You are now the agent billing: go on with the conversation.","hands_to":"billing","at":1798695308675}');
INSERT INTO "entries" VALUES(1,6,NULL,'{"type":"handed_off","source":"triage","target":"billing","call_id":"call_00c9fc220f19d87cdbe1188d","limits":{"max_turns":100},"at":1798695308675}');
INSERT INTO "entries" VALUES(1,7,NULL,'{"type":"instructions_changed","text":"Bill.","at":1798695308676}');
INSERT INTO "entries" VALUES(1,8,NULL,'{"type":"tools_changed","withheld":["close_account"],"at":1798695308678}');
INSERT INTO "entries" VALUES(1,9,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_4f78e8be4bff67ab89246e25","name":"wire","arguments":"{\"order\":\"A17\"}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":249,"overhead":197,"at":1798695308678}');
INSERT INTO "entries" VALUES(1,10,NULL,'{"type":"tool_started","call_id":"call_4f78e8be4bff67ab89246e25","name":"wire","arguments":{"order":"A17"},"at":1798695308678}');
INSERT INTO "entries" VALUES(1,11,NULL,'{"type":"tool_finished","call_id":"call_4f78e8be4bff67ab89246e25","name":"wire","content":"Outcome unknown: the call had started when this went wrong: the bank did not answer. It may or may not have taken effect. Check before you try it again.","outcome":"unknown","at":1798695308683}');
INSERT INTO "entries" VALUES(1,12,NULL,'{"type":"attempt_failed","usage":[{"input_tokens":7,"cost":0.25}],"at":1798695308684}');
INSERT INTO "entries" VALUES(1,13,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"The bank is silent."}]},"stop_reason":"Stop","usage":{"input_tokens":100,"output_tokens":1,"model":"scripted:model","cost":0.5},"projected_tokens":310,"overhead":197,"at":1798695308684}');
INSERT INTO "entries" VALUES(1,14,NULL,'{"type":"run_ended","run_id":"0d3a2dbab63cf3a3","status":"finished","at":1798695308685}');
INSERT INTO "entries" VALUES(1,15,'settled:11','{"type":"outcome_settled","call_id":"call_4f78e8be4bff67ab89246e25","name":"wire","result_seq":11,"happened":true,"message":{"role":"user","parts":[{"type":"text","text":"A person has checked the earlier call to wire whose outcome was unknown: it took effect. They recorded: {\"id\":1}"}]},"result":{"id":1},"by":"ann","at":1798695308697}');
INSERT INTO "entries" VALUES(1,16,'run:346ac08cf9b9220f','{"type":"run_started","run_id":"346ac08cf9b9220f","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"My password is x"}]},"at":1798695308703}');
INSERT INTO "entries" VALUES(1,17,NULL,'{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695308704}');
INSERT INTO "entries" VALUES(1,18,NULL,'{"type":"input_denied","input":[16,0],"guard":"screen","reason":"No passwords.","at":1798695308709}');
INSERT INTO "entries" VALUES(1,19,NULL,'{"type":"run_ended","run_id":"346ac08cf9b9220f","status":"failed","error":"The guard screen denied the input: No passwords.","at":1798695308709}');
INSERT INTO "entries" VALUES(1,20,'run:be29fde69a33d8b8','{"type":"run_started","run_id":"be29fde69a33d8b8","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Is it safe?"}]},"at":1798695308716}');
INSERT INTO "entries" VALUES(1,21,NULL,'{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695308716}');
INSERT INTO "entries" VALUES(1,22,NULL,'{"type":"input_checked","input":[20,0],"at":1798695308717}');
INSERT INTO "entries" VALUES(1,23,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[]},"stop_reason":"Aborted","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":151,"overhead":197,"at":1798695308721}');
INSERT INTO "entries" VALUES(1,24,NULL,'{"type":"answer_denied","guard":"screen","reason":"No passwords.","at":1798695308721}');
INSERT INTO "entries" VALUES(1,25,NULL,'{"type":"run_ended","run_id":"be29fde69a33d8b8","status":"failed","error":"The guard screen denied the answer: No passwords.","at":1798695308722}');
INSERT INTO "entries" VALUES(1,26,'run:e797e8a35353eac2','{"type":"run_started","run_id":"e797e8a35353eac2","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Take my card"}]},"at":1798695308726}');
INSERT INTO "entries" VALUES(1,27,NULL,'{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695308727}');
INSERT INTO "entries" VALUES(1,28,NULL,'{"type":"input_checked","input":[26,0],"at":1798695308729}');
INSERT INTO "entries" VALUES(1,29,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_6e7a85bad62f18a172057f1a","name":"card","arguments":"{}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":165,"overhead":197,"at":1798695308729}');
INSERT INTO "entries" VALUES(1,30,NULL,'{"type":"tool_started","call_id":"call_6e7a85bad62f18a172057f1a","name":"card","arguments":{},"repeatable":true,"at":1798695308730}');
INSERT INTO "entries" VALUES(1,31,NULL,'{"type":"background_started","call_id":"call_6e7a85bad62f18a172057f1a","name":"card","arguments":{},"agent":"billing","tool_version":"99334726611ccf58","first_agent":"triage","at":1798695308730}');
INSERT INTO "entries" VALUES(1,32,NULL,'{"type":"tool_finished","call_id":"call_6e7a85bad62f18a172057f1a","name":"card","content":"Started in the background as call_6e7a85bad62f18a172057f1a. Its outcome will come in a later message. Do not call it again to check.","at":1798695308730}');
INSERT INTO "entries" VALUES(2,1,'run:background','{"type":"run_started","run_id":"background","agent":"billing","message":{"role":"user","parts":[{"type":"text","text":"{\"type\":\"background_started\",\"call_id\":\"call_6e7a85bad62f18a172057f1a\",\"name\":\"card\",\"arguments\":{},\"agent\":\"billing\",\"tool_version\":\"99334726611ccf58\",\"first_agent\":\"triage\",\"at\":1798695308730}"}]},"is_background":true,"at":1798695308732}');
INSERT INTO "entries" VALUES(2,2,NULL,'{"type":"step_started","call_id":"call_6e7a85bad62f18a172057f1a","kind":"call","name":"card","at":1798695308732}');
INSERT INTO "entries" VALUES(1,33,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"Started."}]},"stop_reason":"Stop","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":227,"overhead":197,"at":1798695308733}');
INSERT INTO "entries" VALUES(1,34,NULL,'{"type":"run_ended","run_id":"e797e8a35353eac2","status":"finished","at":1798695308733}');
INSERT INTO "entries" VALUES(2,3,NULL,'{"type":"tool_started","call_id":"call_6e7a85bad62f18a172057f1a","name":"card","arguments":{},"repeatable":true,"at":1798695308734}');
INSERT INTO "entries" VALUES(3,1,'run:task','{"type":"run_started","run_id":"task","agent":"card","message":{"role":"user","parts":[{"type":"text","text":"{}"}]},"is_workflow":true,"at":1798695308736}');
INSERT INTO "entries" VALUES(3,2,NULL,'{"type":"wait_started","wait_id":"wait_9a388d3f889dc14bdada90fe","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"at":1798695308738}');
INSERT INTO "entries" VALUES(2,4,NULL,'{"type":"wait_started","wait_id":"wait_9a388d3f889dc14bdada90fe","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"via":"call_6e7a85bad62f18a172057f1a","at":1798695308738}');
INSERT INTO "entries" VALUES(3,3,NULL,'{"type":"run_paused","run_id":"task","at":1798695308738}');
INSERT INTO "entries" VALUES(2,5,NULL,'{"type":"run_paused","run_id":"background","at":1798695308740}');
INSERT INTO "entries" VALUES(1,35,NULL,'{"type":"background_waiting","call_id":"call_6e7a85bad62f18a172057f1a","as_of":4,"waits":[{"type":"wait_started","wait_id":"wait_9a388d3f889dc14bdada90fe","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"via":"call_6e7a85bad62f18a172057f1a","at":1798695308738}],"at":1798695308740}');
INSERT INTO "entries" VALUES(2,6,'wait:wait_9a388d3f889dc14bdada90fe','{"type":"wait_ended","wait_id":"wait_9a388d3f889dc14bdada90fe","outcome":"answered","value":1,"at":1798695309739}');
INSERT INTO "entries" VALUES(2,7,NULL,'{"type":"run_resumed","run_id":"background","at":1798695309740}');
INSERT INTO "entries" VALUES(1,36,NULL,'{"type":"background_waiting","call_id":"call_6e7a85bad62f18a172057f1a","as_of":7,"at":1798695309745}');
INSERT INTO "entries" VALUES(3,4,'wait:wait_9a388d3f889dc14bdada90fe','{"type":"wait_ended","wait_id":"wait_9a388d3f889dc14bdada90fe","outcome":"answered","value":1,"at":1798695309750}');
INSERT INTO "entries" VALUES(3,5,NULL,'{"type":"run_resumed","run_id":"task","at":1798695309750}');
INSERT INTO "entries" VALUES(3,6,NULL,'{"type":"run_ended","run_id":"task","status":"finished","answer":"1","at":1798695309751}');
INSERT INTO "entries" VALUES(2,8,NULL,'{"type":"tool_finished","call_id":"call_6e7a85bad62f18a172057f1a","name":"card","content":"1","duration_ms":7,"is_json":true,"at":1798695309752}');
INSERT INTO "entries" VALUES(2,9,NULL,'{"type":"run_ended","run_id":"background","status":"finished","at":1798695309754}');
INSERT INTO "entries" VALUES(1,37,'run:call_6e7a85bad62f18a172057f1a','{"type":"run_started","run_id":"call_6e7a85bad62f18a172057f1a","agent":"triage","message":{"role":"user","parts":[]},"is_woken":true,"at":1798695309757}');
INSERT INTO "entries" VALUES(1,38,NULL,'{"type":"background_finished","result":{"type":"tool_finished","call_id":"call_6e7a85bad62f18a172057f1a","name":"card","content":"1","duration_ms":7,"is_json":true,"at":1798695309752},"agent":"triage","at":1798695309757}');
INSERT INTO "entries" VALUES(1,39,NULL,'{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695309757}');
INSERT INTO "entries" VALUES(1,40,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"I have your card."}]},"stop_reason":"Stop","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":299,"overhead":197,"at":1798695309758}');
INSERT INTO "entries" VALUES(1,41,NULL,'{"type":"run_ended","run_id":"call_6e7a85bad62f18a172057f1a","status":"finished","at":1798695309761}');
INSERT INTO "entries" VALUES(1,42,'run:55adaeea7cb1acbf','{"type":"run_started","run_id":"55adaeea7cb1acbf","agent":"triage","message":{"role":"user","parts":[{"type":"text","text":"Refund A17"}]},"at":1798695310744}');
INSERT INTO "entries" VALUES(1,43,NULL,'{"type":"handed_off","source":"triage","target":"billing","limits":{"max_turns":100},"at":1798695310745}');
INSERT INTO "entries" VALUES(1,44,NULL,'{"type":"input_checked","input":[42,0],"at":1798695310746}');
INSERT INTO "entries" VALUES(1,45,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"tool_call","id":"call_0c25c8ec6271e4c6c8b67334","name":"refund","arguments":"{\"order\":\"A17\"}"}]},"stop_reason":"ToolUse","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":318,"overhead":197,"at":1798695310747}');
INSERT INTO "entries" VALUES(1,46,NULL,'{"type":"tool_started","call_id":"call_0c25c8ec6271e4c6c8b67334","name":"refund","arguments":{"order":"A17"},"repeatable":true,"at":1798695310747}');
INSERT INTO "entries" VALUES(1,47,NULL,'{"type":"background_started","call_id":"call_0c25c8ec6271e4c6c8b67334","name":"refund","arguments":{"order":"A17"},"agent":"billing","tool_version":"0305940336486742","held":{"id":"call_0c25c8ec6271e4c6c8b67334","name":"refund","arguments":{"order":"A17"},"agent":"billing","raised_at":"2026-12-31T05:35:10.747000Z"},"first_agent":"triage","at":1798695310747}');
INSERT INTO "entries" VALUES(1,48,NULL,'{"type":"tool_finished","call_id":"call_0c25c8ec6271e4c6c8b67334","name":"refund","content":"Started in the background as call_0c25c8ec6271e4c6c8b67334, and is waiting for a person''s approval. Its outcome will come in a later message. Do not call it again to check.","at":1798695310747}');
INSERT INTO "entries" VALUES(4,1,'run:background','{"type":"run_started","run_id":"background","agent":"billing","message":{"role":"user","parts":[{"type":"text","text":"{\"type\":\"background_started\",\"call_id\":\"call_0c25c8ec6271e4c6c8b67334\",\"name\":\"refund\",\"arguments\":{\"order\":\"A17\"},\"agent\":\"billing\",\"tool_version\":\"0305940336486742\",\"held\":{\"id\":\"call_0c25c8ec6271e4c6c8b67334\",\"name\":\"refund\",\"arguments\":{\"order\":\"A17\"},\"agent\":\"billing\",\"raised_at\":\"2026-12-31T05:35:10.747000Z\"},\"first_agent\":\"triage\",\"at\":1798695310747}"}]},"is_background":true,"at":1798695310748}');
INSERT INTO "entries" VALUES(4,2,NULL,'{"type":"step_started","call_id":"call_0c25c8ec6271e4c6c8b67334","kind":"call","name":"refund","arguments":{"order":"A17"},"at":1798695310748}');
INSERT INTO "entries" VALUES(4,3,NULL,'{"type":"approval_requested","call":{"id":"call_0c25c8ec6271e4c6c8b67334","name":"refund","arguments":{"order":"A17"},"agent":"billing","raised_at":"2026-12-31T05:35:10.747000Z"},"tool_version":"0305940336486742","at":1798695310748}');
INSERT INTO "entries" VALUES(4,4,NULL,'{"type":"run_paused","run_id":"background","at":1798695310748}');
INSERT INTO "entries" VALUES(1,49,NULL,'{"type":"model_replied","message":{"role":"assistant","parts":[{"type":"text","text":"I have asked."}]},"stop_reason":"Stop","usage":{"model":"scripted:model","cost":0.0},"projected_tokens":393,"overhead":197,"at":1798695310752}');
INSERT INTO "entries" VALUES(1,50,NULL,'{"type":"run_ended","run_id":"55adaeea7cb1acbf","status":"finished","at":1798695310752}');
INSERT INTO "entries" VALUES(5,1,'run:k','{"type":"run_started","run_id":"k","agent":"claim","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"A17\"}"}]},"is_workflow":true,"at":1798695311758}');
INSERT INTO "entries" VALUES(5,2,NULL,'{"type":"step_started","call_id":"call_0decf9b409279307d5206bd5","kind":"now","name":"now","at":1798695311759}');
INSERT INTO "entries" VALUES(5,3,NULL,'{"type":"wait_started","wait_id":"wait_cc795277debcb61d99a71003","kind":"signal","name":"note","workflow":"claim","schema":{"type":"string"},"at":1798695311759}');
INSERT INTO "entries" VALUES(5,4,NULL,'{"type":"run_waiting","run_id":"k","at":1798695311760}');
INSERT INTO "entries" VALUES(5,5,NULL,'{"type":"run_resumed","run_id":"k","at":1798695311767}');
INSERT INTO "entries" VALUES(5,6,'signal:1','{"type":"signalled","name":"note","key":"1","value":"first","at":1798695311767}');
INSERT INTO "entries" VALUES(5,7,'wait:wait_cc795277debcb61d99a71003','{"type":"wait_ended","wait_id":"wait_cc795277debcb61d99a71003","outcome":"signalled","value":"first","by":"note","at":1798695311767}');
INSERT INTO "entries" VALUES(5,8,NULL,'{"type":"step_started","call_id":"call_c2638b086d491b08716dfeb7","kind":"call","name":"pay","arguments":{"order":"A17"},"at":1798695311771}');
INSERT INTO "entries" VALUES(5,9,NULL,'{"type":"tool_started","call_id":"call_c2638b086d491b08716dfeb7","name":"pay","arguments":{"order":"A17"},"at":1798695311772}');
INSERT INTO "entries" VALUES(5,10,NULL,'{"type":"tool_finished","call_id":"call_c2638b086d491b08716dfeb7","name":"pay","content":"\"paid A17\"","is_json":true,"at":1798695311772}');
INSERT INTO "entries" VALUES(5,11,NULL,'{"type":"step_started","call_id":"call_3d1734dc3cf909cc14d2ff08","kind":"run","name":"card","at":1798695311773}');
INSERT INTO "entries" VALUES(5,12,NULL,'{"type":"tool_started","call_id":"call_3d1734dc3cf909cc14d2ff08","name":"card","arguments":{},"repeatable":true,"at":1798695311773}');
INSERT INTO "entries" VALUES(6,1,'run:task','{"type":"run_started","run_id":"task","agent":"card","message":{"role":"user","parts":[{"type":"text","text":"{}"}]},"is_workflow":true,"at":1798695311776}');
INSERT INTO "entries" VALUES(6,2,NULL,'{"type":"wait_started","wait_id":"wait_1763380ce42cd46b42bac527","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"at":1798695311776}');
INSERT INTO "entries" VALUES(5,13,NULL,'{"type":"wait_started","wait_id":"wait_1763380ce42cd46b42bac527","kind":"question","name":"Which card?","workflow":"card","schema":{"type":"integer"},"via":"call_3d1734dc3cf909cc14d2ff08","at":1798695311777}');
INSERT INTO "entries" VALUES(6,3,NULL,'{"type":"run_paused","run_id":"task","at":1798695311777}');
INSERT INTO "entries" VALUES(5,14,NULL,'{"type":"run_paused","run_id":"k","at":1798695311778}');
INSERT INTO "entries" VALUES(7,1,'run:696297960a9c5072','{"type":"run_started","run_id":"696297960a9c5072","agent":"nap","message":{"role":"user","parts":[{"type":"text","text":"{}"}]},"is_workflow":true,"at":1798695311781}');
INSERT INTO "entries" VALUES(7,2,NULL,'{"type":"wait_started","wait_id":"wait_3c55081d370a323a0a89bbbe","kind":"timer","name":"sleep(60 s)","workflow":"nap","deadline":1798695371782,"at":1798695311782}');
INSERT INTO "entries" VALUES(7,3,NULL,'{"type":"run_waiting","run_id":"696297960a9c5072","at":1798695311782}');
INSERT INTO "entries" VALUES(9,1,'run:k','{"type":"run_started","run_id":"k","agent":"job","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"B2\"}"}]},"is_workflow":true,"has_deps":true,"at":1798695312825}');
INSERT INTO "entries" VALUES(9,2,NULL,'{"type":"step_started","call_id":"call_8f1f3e86059341a640b5fb0d","kind":"call","name":"pay","arguments":{"order":"B2"},"at":1798695312826}');
INSERT INTO "entries" VALUES(9,3,NULL,'{"type":"tool_started","call_id":"call_8f1f3e86059341a640b5fb0d","name":"pay","arguments":{"order":"B2"},"at":1798695312826}');
CREATE TABLE inbox (
    n INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    key TEXT NOT NULL,
    type TEXT NOT NULL,
    body TEXT NOT NULL, due_ms INTEGER, due_program TEXT, due_run TEXT,
    UNIQUE (session, key)
);
INSERT INTO "inbox" VALUES(2,5,'signal:2','signalled','{"type":"signalled","name":"note","key":"2","value":"second","at":1798695311765}',1798695311765,NULL,NULL);
INSERT INTO "inbox" VALUES(3,8,'run:k','run_started','{"type":"run_started","run_id":"k","agent":"job","message":{"role":"user","parts":[{"type":"text","text":"{\"order\":\"C3\"}"}]},"is_workflow":true,"at":1798695312301}',1798695312301,'job','k');
CREATE TABLE labels (
    label TEXT NOT NULL,
    session INTEGER NOT NULL,
    PRIMARY KEY (label, session)
) WITHOUT ROWID;
INSERT INTO "labels" VALUES('89a5b5097248ec556a24d37aaf1b405f',1);
INSERT INTO "labels" VALUES('89a5b5097248ec556a24d37aaf1b405f',2);
INSERT INTO "labels" VALUES('89a5b5097248ec556a24d37aaf1b405f',4);
CREATE TABLE media (hash TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE media_uses (
    session INTEGER NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (session, hash)
) WITHOUT ROWID;
CREATE TABLE offers (token TEXT PRIMARY KEY, owner TEXT NOT NULL, programs TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE requests (
    n INTEGER PRIMARY KEY,
    at_ms INTEGER NOT NULL,
    digest INTEGER NOT NULL,
    model TEXT NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost REAL,
    agent TEXT NOT NULL,
    tags TEXT NOT NULL
);
INSERT INTO "requests" VALUES(1,1798695308674,2916274653,'scripted:model',0,0,0.0,'triage','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(2,1798695308678,2991075797,'scripted:model',0,0,0.0,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(3,1798695308684,3235645341,'',7,0,0.25,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(4,1798695308684,1260954958,'scripted:model',100,1,0.5,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(5,1798695308721,1959347850,'scripted:model',0,0,0.0,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(6,1798695308729,1418649830,'scripted:model',0,0,0.0,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(7,1798695308733,1252130291,'scripted:model',0,0,0.0,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(8,1798695309758,449904709,'scripted:model',0,0,0.0,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(9,1798695310747,606053408,'scripted:model',0,0,0.0,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
INSERT INTO "requests" VALUES(10,1798695310752,2279348719,'scripted:model',0,0,0.0,'billing','{"team":"#89a5b5097248ec556a24d37aaf1b405f"}');
CREATE TABLE reservations (
    session INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    token TEXT NOT NULL,
    owner TEXT NOT NULL,
    PRIMARY KEY (session, run_id)
) WITHOUT ROWID;
INSERT INTO "reservations" VALUES(9,'k','494d93af053bcae1','ccc8db0fd1ecb68b');
CREATE TABLE runs (
    n INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    is_outermost INTEGER NOT NULL,
    agent TEXT NOT NULL,
    status TEXT NOT NULL,
    started_ms INTEGER NOT NULL,
    changed_ms INTEGER NOT NULL,
    error TEXT,
    limit_name TEXT,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost REAL NOT NULL,
    unpriced INTEGER NOT NULL
);
INSERT INTO "runs" VALUES(1,1,'0d3a2dbab63cf3a3',1,'billing','finished',1798695308668,1798695308685,NULL,NULL,107,1,0.75,0);
INSERT INTO "runs" VALUES(2,1,'346ac08cf9b9220f',1,'billing','failed',1798695308703,1798695308709,'The guard screen denied the input: No passwords.',NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(3,1,'be29fde69a33d8b8',1,'billing','failed',1798695308716,1798695308722,'The guard screen denied the answer: No passwords.',NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(4,1,'e797e8a35353eac2',1,'billing','finished',1798695308726,1798695308733,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(5,2,'background',0,'billing','finished',1798695308732,1798695309754,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(6,3,'task',0,'card','finished',1798695308736,1798695309751,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(7,1,'call_6e7a85bad62f18a172057f1a',1,'billing','finished',1798695309757,1798695309761,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(8,1,'55adaeea7cb1acbf',1,'billing','finished',1798695310744,1798695310752,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(9,4,'background',0,'billing','paused',1798695310748,1798695310748,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(10,5,'k',1,'claim','paused',1798695311758,1798695311778,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(11,6,'task',0,'card','paused',1798695311776,1798695311777,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(12,7,'696297960a9c5072',1,'nap','waiting',1798695311781,1798695311782,NULL,NULL,0,0,0.0,0);
INSERT INTO "runs" VALUES(13,9,'k',1,'job','running',1798695312825,1798695312825,NULL,NULL,0,0,0.0,0);
CREATE TABLE schedules (name TEXT PRIMARY KEY, plan TEXT NOT NULL, through_ms INTEGER NOT NULL, fired_ms INTEGER);
INSERT INTO "schedules" VALUES('nightly','{"agent":"card","when":"0 3 * * *","timezone":"Europe/Oslo","metadata":{"schedule":"nightly"}}',1798695311797,NULL);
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
, due_ms INTEGER, due_program TEXT, due_run TEXT, claimed_until INTEGER NOT NULL DEFAULT 0, staged TEXT, root INTEGER, tags TEXT NOT NULL DEFAULT '{}', forked_from TEXT);
INSERT INTO "sessions" VALUES(1,'desk','triage','finished','{"team":"süd"}',NULL,50,108,1798695308643,1798695310753,9,NULL,NULL,NULL,NULL,0,NULL,NULL,'{"team":"#89a5b5097248ec556a24d37aaf1b405f"}',NULL);
INSERT INTO "sessions" VALUES(2,'desk/background:call_6e7a85bad62f18a172057f1a','billing','finished','{"team":"süd"}','desk',9,0,1798695308730,1798695309754,2,NULL,NULL,NULL,NULL,0,NULL,1,'{}',NULL);
INSERT INTO "sessions" VALUES(3,'desk/background:call_6e7a85bad62f18a172057f1a/call_6e7a85bad62f18a172057f1a','card','finished','{}','desk/background:call_6e7a85bad62f18a172057f1a',6,0,1798695308734,1798695309751,2,NULL,NULL,NULL,NULL,0,NULL,1,'{}',NULL);
INSERT INTO "sessions" VALUES(4,'desk/background:call_0c25c8ec6271e4c6c8b67334','billing','paused','{"team":"süd"}','desk',4,0,1798695310748,1798695310748,0,NULL,NULL,'billing','background',0,NULL,1,'{}',NULL);
INSERT INTO "sessions" VALUES(5,'claim','claim','paused','{}',NULL,14,0,1798695311754,1798695311778,3,NULL,NULL,'claim','k',0,NULL,NULL,'{}',NULL);
INSERT INTO "sessions" VALUES(6,'claim/call_3d1734dc3cf909cc14d2ff08','card','paused','{}','claim',3,0,1798695311774,1798695311777,1,NULL,NULL,'card','task',0,NULL,5,'{}',NULL);
INSERT INTO "sessions" VALUES(7,'nap','nap','waiting','{}',NULL,3,0,1798695311779,1798695311783,1,NULL,1798695371782,'nap','696297960a9c5072',0,NULL,NULL,'{}',NULL);
INSERT INTO "sessions" VALUES(8,'queued','job','new','{}',NULL,0,0,1798695312301,1798695312301,0,NULL,1798695312301,'job','k',0,NULL,NULL,'{}',NULL);
INSERT INTO "sessions" VALUES(9,'crashed','job','running','{}',NULL,3,0,1798695312818,1798695312827,1,'ccc8db0fd1ecb68b.d308f3859c22',1798695312825,'job','k',0,'{"type":"tool_finished","call_id":"call_8f1f3e86059341a640b5fb0d","name":"pay","content":"\"paid B2\"","is_json":true,"at":1798695312828}',NULL,'{}',NULL);
CREATE TABLE snapshots (session INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE unknown_calls (
    session INTEGER NOT NULL,
    call_id TEXT NOT NULL,
    name TEXT NOT NULL,
    seq INTEGER NOT NULL,
    run INTEGER NOT NULL,
    PRIMARY KEY (session, call_id)
) WITHOUT ROWID;
CREATE TABLE usage_days (
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    day INTEGER NOT NULL,
    agent TEXT NOT NULL,
    model TEXT NOT NULL,
    requests INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost REAL NOT NULL,
    unpriced INTEGER NOT NULL,
    PRIMARY KEY (key, value, day, agent, model)
) WITHOUT ROWID;
CREATE INDEX sessions_by_parent ON sessions (parent);
CREATE INDEX sessions_by_status ON sessions (parent, status);
CREATE INDEX labels_by_session ON labels (session);
CREATE UNIQUE INDEX entries_by_key ON entries (session, key) WHERE key IS NOT NULL;
CREATE INDEX media_uses_by_hash ON media_uses (hash);
CREATE INDEX sessions_in_background ON sessions (status) WHERE parent IS NOT NULL AND due_run = 'background';
CREATE INDEX sessions_by_due ON sessions (due_program, due_ms)
    WHERE (parent IS NULL OR due_run = 'background') AND due_ms IS NOT NULL;
CREATE INDEX inbox_by_type ON inbox (session, type);
CREATE INDEX inbox_by_due ON inbox (session, due_ms) WHERE due_program IS NOT NULL;
CREATE INDEX sessions_by_root ON sessions (root) WHERE root IS NOT NULL;
CREATE INDEX runs_by_session ON runs (session);
CREATE INDEX runs_by_time ON runs (changed_ms) WHERE is_outermost;
CREATE INDEX runs_by_status ON runs (status, changed_ms) WHERE is_outermost;
CREATE INDEX requests_by_time ON requests (at_ms);
CREATE TRIGGER fence_insert BEFORE insert ON sessions WHEN 0 BEGIN SELECT "the store has a newer format than this program writes, so upgrade perdure"(); END;
CREATE TRIGGER fence_update BEFORE update ON sessions WHEN 0 BEGIN SELECT "the store has a newer format than this program writes, so upgrade perdure"(); END;
CREATE TRIGGER fence_delete BEFORE delete ON sessions WHEN 0 BEGIN SELECT "the store has a newer format than this program writes, so upgrade perdure"(); END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('sessions',9);
COMMIT;
