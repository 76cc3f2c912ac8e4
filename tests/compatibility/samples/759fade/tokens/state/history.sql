BEGIN TRANSACTION;
CREATE TABLE breakers (tenant TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (tenant, name));
CREATE TABLE checkpoints (run TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE effects (
            seq INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            run TEXT NOT NULL,
            kind TEXT NOT NULL,
            key TEXT NOT NULL,
            state TEXT NOT NULL,
            body TEXT NOT NULL
        );
CREATE TABLE events (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            key TEXT NOT NULL UNIQUE,
            time TEXT NOT NULL,
            type TEXT NOT NULL,
            run TEXT,
            body TEXT NOT NULL
        );
INSERT INTO "events" VALUES(1,'3dfb45849d0d:1:launched','2026-12-25T16:46:09.351752Z','launched','3dfb45849d0d','{"time":"2026-12-25T16:46:09.351752Z","type":"launched","run":"3dfb45849d0d","code":null,"reason":"attempt 1 started","attempt":1,"missing":[],"warnings":[],"name":"holder","agent":"sleep","tenant":"acme","command":["sleep","100"],"grants":[],"isolation":"namespaces","cgroup":"/nonexistent/agent-run-3dfb45849d0d-1","parent":null,"token":"4a047a941b2f83b36ec9215a","for_run":null}');
INSERT INTO "events" VALUES(2,'3dfb45849d0d:1:ending','2026-12-25T16:46:09.452796Z','revoked','3dfb45849d0d','{"time":"2026-12-25T16:46:09.452796Z","type":"revoked","run":"3dfb45849d0d","code":"revoked","reason":"the token b938c362b8c26be6ea4014c5 was revoked: leaked","actor":"root","attempt":1,"exit_code":137,"signal":9}');
INSERT INTO "events" VALUES(3,'3dfb45849d0d:end','2026-12-25T16:46:09.452847Z','ended','3dfb45849d0d','{"time":"2026-12-25T16:46:09.452847Z","type":"ended","run":"3dfb45849d0d","code":"revoked","reason":"the token b938c362b8c26be6ea4014c5 was revoked: leaked","actor":"root","outcome":"revoked","attempt":1,"exit_code":137,"usage":{"wall_seconds":0.099,"cpu_seconds":0.004,"peak_memory_bytes":786432,"peak_pids":1},"spent":{}}');
INSERT INTO "events" VALUES(4,'revoked:b938c362b8c26be6ea4014c5','2026-12-25T16:46:09.451690Z','token-revoked',NULL,'{"time":"2026-12-25T16:46:09.451690Z","type":"token-revoked","run":null,"code":"revoked","reason":"the token b938c362b8c26be6ea4014c5 was revoked: leaked","actor":"root","token":"b938c362b8c26be6ea4014c5"}');
CREATE TABLE recipes (run TEXT PRIMARY KEY, body TEXT NOT NULL, dismissed INTEGER) WITHOUT ROWID;
INSERT INTO "recipes" VALUES('3dfb45849d0d','{"version":1,"policy":{"command":["sleep","100"],"workspace":"/usr/share","cwd":"/usr/share","grants":[],"hide":[],"env":[],"name":"holder","agent":"sleep","tenant":"acme","limits":{"memory":null,"pids":null,"cpus":null},"timeout":600.0,"grace":5.0,"restart":false,"max_restarts":5,"backoff":1.0,"detach":true,"isolation":"auto","strict":false,"profile_files":[],"links":[],"publish":[],"budgets":[],"on_stop":[],"routes":[],"prices":[],"token":{"lineage":["b938c362b8c26be6ea4014c5","4a047a941b2f83b36ec9215a"],"expires":2113577168.827},"token_file":"@ROOT@/home/project/child-of-revoked.token","ceilings":[{"workspace":"/usr/share","grants":[]}],"lease":null,"health_cmd":null,"health_interval":5.0,"max_concurrent":null,"allow_irreversible":[],"breaker_failures":5,"breaker_cooldown":60.0,"errand":[],"outer_agents":[]},"is_resumable":true,"ancestors":[]}',0);
CREATE TABLE runs (id TEXT PRIMARY KEY, name TEXT, started TEXT NOT NULL, ended TEXT, body TEXT NOT NULL);
INSERT INTO "runs" VALUES('3dfb45849d0d','holder','2026-12-25T16:46:09.005495Z','2026-12-25T16:46:09.452837Z','{"id":"3dfb45849d0d","name":"holder","agent":"sleep","tenant":"acme","command":["sleep","100"],"grants":[],"workspace":"/usr/share","isolation":"namespaces","detached":true,"sandbox":false,"started":"2026-12-25T16:46:09.005495Z","state":"ended","attempt":1,"supervisor_pid":4200000,"cgroup":null,"grace_remaining":null,"outcome":"revoked","reason":"the token b938c362b8c26be6ea4014c5 was revoked: leaked","exit_code":137,"exit_status":123,"ended":"2026-12-25T16:46:09.452837Z","usage":{"wall_seconds":0.099,"cpu_seconds":0.004,"peak_memory_bytes":786432,"peak_pids":1},"spent":{},"parent":null,"token":"4a047a941b2f83b36ec9215a","for_run":null}');
CREATE INDEX events_by_run ON events (run);
CREATE INDEX runs_by_name ON runs (name, started) WHERE name IS NOT NULL;
CREATE INDEX effects_by_key ON effects (run, kind, key);
CREATE INDEX effects_by_state ON effects (state, kind);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',4);
COMMIT;
PRAGMA user_version = 2;
PRAGMA journal_mode = wal;
