BEGIN TRANSACTION;
CREATE TABLE account (
	username TEXT NOT NULL, 
	password_hash TEXT NOT NULL, 
	role VARCHAR(32) NOT NULL, 
	may_submit BOOLEAN NOT NULL, team TEXT, identity TEXT, 
	CONSTRAINT account_pkey PRIMARY KEY (username)
);
CREATE TABLE airflow_release (
	bundle TEXT NOT NULL, 
	version INTEGER, 
	source TEXT NOT NULL, 
	exceptions TEXT NOT NULL, 
	CONSTRAINT airflow_release_pkey PRIMARY KEY (bundle)
);
CREATE TABLE api_token (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	digest TEXT NOT NULL, 
	username TEXT NOT NULL, 
	name TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	expires_at DATETIME NOT NULL, 
	CONSTRAINT api_token_username_fkey FOREIGN KEY(username) REFERENCES account (username) ON DELETE CASCADE, 
	CONSTRAINT api_token_digest_key UNIQUE (digest)
);
CREATE TABLE asset (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	name TEXT NOT NULL, 
	uri TEXT NOT NULL, 
	"group" TEXT NOT NULL, 
	extra TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	CONSTRAINT asset_name_key UNIQUE (name)
);
CREATE TABLE asset_event (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	asset_id INTEGER NOT NULL, 
	extra TEXT NOT NULL, 
	source_dag_id TEXT, 
	source_run_id TEXT, 
	source_task_id TEXT, 
	source_map_index INTEGER NOT NULL, 
	at DATETIME NOT NULL, team TEXT, 
	CONSTRAINT asset_event_asset_id_fkey FOREIGN KEY(asset_id) REFERENCES asset (id) ON DELETE CASCADE
);
CREATE TABLE asset_event_alias (
	alias TEXT NOT NULL, 
	event_id INTEGER NOT NULL, 
	CONSTRAINT asset_event_alias_pkey PRIMARY KEY (alias, event_id), 
	CONSTRAINT asset_event_alias_event_id_fkey FOREIGN KEY(event_id) REFERENCES asset_event (id) ON DELETE CASCADE
);
CREATE TABLE asset_link (
	dag_id TEXT NOT NULL, 
	role TEXT NOT NULL, 
	task_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	CONSTRAINT asset_link_pkey PRIMARY KEY (dag_id, role, task_id, "key"), 
	CONSTRAINT asset_link_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE
);
CREATE TABLE asset_queue (
	dag_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	event_id INTEGER NOT NULL, 
	CONSTRAINT asset_queue_pkey PRIMARY KEY (dag_id, "key", event_id), 
	CONSTRAINT asset_queue_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE, 
	CONSTRAINT asset_queue_event_id_fkey FOREIGN KEY(event_id) REFERENCES asset_event (id) ON DELETE CASCADE
);
CREATE TABLE attempt (
	id INTEGER NOT NULL, 
	run INTEGER NOT NULL, 
	task_id TEXT NOT NULL, 
	map_index INTEGER NOT NULL, 
	try_number INTEGER NOT NULL, 
	state VARCHAR(32) NOT NULL, 
	snapshot_id TEXT NOT NULL, 
	queued_at DATETIME NOT NULL, 
	callback VARCHAR(32), 
	executor TEXT, 
	node TEXT, 
	host TEXT, 
	start_date DATETIME, 
	end_date DATETIME, 
	cause VARCHAR(32), 
	error TEXT, 
	rendered TEXT, 
	log TEXT, 
	rank INTEGER, 
	cpus DOUBLE, 
	gpus DOUBLE, 
	memory BIGINT, 
	devices TEXT, 
	ray_actor_id TEXT, 
	peak_memory BIGINT, 
	cpu_seconds DOUBLE, 
	gpu_utilization DOUBLE, 
	peak_gpu_memory BIGINT, 
	was_cached BOOLEAN, cache_reason TEXT, version_id INTEGER, records TEXT, reused INTEGER, resume_key TEXT, resume_record TEXT, inputs TEXT, fills_gap BOOLEAN, 
	CONSTRAINT attempt_pkey PRIMARY KEY (id)
);
INSERT INTO "attempt" VALUES(1799170973698375,1,'a',-1,1,'success','snapshot-1','2027-01-05 17:42:53.690271',NULL,'RayExecutor','node','worker-6645622c695ec-1','2027-01-05 17:42:52.705561','2027-01-05 17:42:53.705561',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempt" VALUES(1799170973706834,1,'b',-1,1,'failed','snapshot-1','2027-01-05 17:42:53.706153',NULL,'RayExecutor','node','worker-6645622c695ec-1','2027-01-05 17:42:52.709417','2027-01-05 17:42:53.709417','exception','it failed',NULL,'a line
',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE backfill (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	dag_id TEXT NOT NULL, 
	from_date DATETIME NOT NULL, 
	to_date DATETIME NOT NULL, 
	conf TEXT NOT NULL, 
	reprocess_behavior TEXT NOT NULL, 
	max_active_runs INTEGER NOT NULL, 
	run_backwards BOOLEAN NOT NULL, 
	is_paused BOOLEAN NOT NULL, 
	created_at DATETIME NOT NULL, 
	cancelled_at DATETIME, 
	CONSTRAINT backfill_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE
);
CREATE TABLE backfill_run (
	backfill_id INTEGER NOT NULL, 
	logical_date DATETIME NOT NULL, 
	run INTEGER, 
	left_because TEXT, 
	ended_as VARCHAR(32), 
	ended_at DATETIME, 
	CONSTRAINT backfill_run_pkey PRIMARY KEY (backfill_id, logical_date), 
	CONSTRAINT backfill_run_backfill_id_fkey FOREIGN KEY(backfill_id) REFERENCES backfill (id) ON DELETE CASCADE
);
CREATE TABLE child_instance (
	run INTEGER NOT NULL, 
	task_id TEXT NOT NULL, 
	map_index INTEGER NOT NULL, 
	parent_task_id TEXT NOT NULL, 
	parent_map_index INTEGER NOT NULL, 
	"key" TEXT NOT NULL, 
	function TEXT NOT NULL, 
	arguments TEXT NOT NULL, 
	CONSTRAINT child_instance_pkey PRIMARY KEY (run, task_id, map_index)
);
CREATE TABLE child_task (
	run INTEGER NOT NULL, 
	task_id TEXT NOT NULL, 
	spec TEXT NOT NULL, 
	CONSTRAINT child_task_pkey PRIMARY KEY (run, task_id)
);
CREATE TABLE connection (
	conn_id TEXT NOT NULL, 
	conn_type TEXT, 
	description TEXT, 
	host TEXT, 
	schema TEXT, 
	login TEXT, 
	password TEXT, 
	port INTEGER, 
	extra TEXT, team TEXT, 
	CONSTRAINT connection_pkey PRIMARY KEY (conn_id)
);
CREATE TABLE curve (
	attempt INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	points BIGINT NOT NULL, 
	first_step BIGINT NOT NULL, 
	last_step BIGINT NOT NULL, 
	last_value DOUBLE, 
	CONSTRAINT curve_pkey PRIMARY KEY (attempt, name)
);
CREATE TABLE dag (
	dag_id TEXT NOT NULL, 
	file TEXT NOT NULL, 
	version_id INTEGER NOT NULL, 
	is_paused BOOLEAN NOT NULL, 
	is_stale BOOLEAN NOT NULL, 
	forecast TEXT, 
	last_interval_start DATETIME, 
	last_interval_end DATETIME, 
	next_interval_start DATETIME, 
	next_interval_end DATETIME, 
	next_run_after DATETIME, team TEXT, 
	CONSTRAINT dag_pkey PRIMARY KEY (dag_id)
);
INSERT INTO "dag" VALUES('d','dags/d.py',1,0,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE dag_file (
	file TEXT NOT NULL, 
	snapshot_id TEXT NOT NULL, 
	parsed_at DATETIME NOT NULL, 
	error TEXT, 
	CONSTRAINT dag_file_pkey PRIMARY KEY (file)
);
INSERT INTO "dag_file" VALUES('dags/d.py','snapshot-1','2027-01-05 17:42:53.676652',NULL);
CREATE TABLE dag_label (
	dag_id TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	name TEXT NOT NULL, 
	CONSTRAINT dag_label_pkey PRIMARY KEY (dag_id, kind, name), 
	CONSTRAINT dag_label_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE
);
INSERT INTO "dag_label" VALUES('d','tag','example');
CREATE TABLE dag_run (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	dag_id TEXT NOT NULL, 
	run_id TEXT NOT NULL, 
	run_type VARCHAR(32) NOT NULL, 
	state VARCHAR(32) NOT NULL, 
	revision INTEGER NOT NULL, 
	version_id INTEGER NOT NULL, 
	snapshot_id TEXT NOT NULL, 
	conf TEXT NOT NULL, 
	logical_date DATETIME, 
	data_interval_start DATETIME, 
	data_interval_end DATETIME, 
	run_after DATETIME NOT NULL, 
	queued_at DATETIME NOT NULL, 
	start_date DATETIME, 
	end_date DATETIME, 
	clear_number INTEGER NOT NULL, 
	triggered_by TEXT, 
	note TEXT, 
	verdict VARCHAR(32), 
	backfill_id INTEGER, 
	deadlines TEXT, 
	deadline_at DATETIME, env TEXT, tags TEXT, resumed_from TEXT, team TEXT, priority INTEGER DEFAULT '0' NOT NULL, 
	CONSTRAINT dag_run_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE, 
	CONSTRAINT dag_run_version_id_fkey FOREIGN KEY(version_id) REFERENCES dag_version (id), 
	CONSTRAINT dag_run_dag_id_logical_date_key UNIQUE (dag_id, logical_date), 
	CONSTRAINT dag_run_dag_id_run_id_key UNIQUE (dag_id, run_id)
);
INSERT INTO "dag_run" VALUES(1,'d','manual__2027-01-05T17:42:53.685272+00:00','manual','failed',0,1,'snapshot-1','{"size":2}',NULL,NULL,NULL,'2027-01-05 17:42:53.685272','2027-01-05 17:42:53.685272','2027-01-05 17:42:53.690271','2027-01-05 17:42:53.709866',0,'test',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0);
CREATE TABLE dag_version (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	dag_id TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	spec TEXT NOT NULL, 
	header TEXT NOT NULL, 
	snapshot_id TEXT NOT NULL, 
	created_at DATETIME NOT NULL, author TEXT, is_submission BOOLEAN, git_commit TEXT, git_dirty BOOLEAN, team TEXT, 
	CONSTRAINT dag_version_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE, 
	CONSTRAINT dag_version_dag_id_number_key UNIQUE (dag_id, number)
);
INSERT INTO "dag_version" VALUES(1,'d',1,'eeeafcf4bea7f3cee8996dc6595617f33acc954e3b5f5e3ff00d6306db3db7df','{"header":{"dag_id":"d","file":"dags/d.py","schedule":{"timetable":{"kind":"NullTimetable","is_periodic":false},"start_date":"2024-01-01T00:00:00Z","catchup":true},"tags":["example"]},"tasks":[{"task_id":"a","operator":"Test"},{"task_id":"b","operator":"Test","upstream":["a"],"inputs":[{"task_id":"a"}]}]}','{"dag_id":"d","file":"dags/d.py","schedule":{"timetable":{"kind":"NullTimetable","is_periodic":false},"start_date":"2024-01-01T00:00:00Z","catchup":true},"tags":["example"]}','snapshot-1','2027-01-05 17:42:53.676652',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE data_key (
	name TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	created_at DATETIME NOT NULL, team TEXT, 
	CONSTRAINT data_key_pkey PRIMARY KEY (name)
);
INSERT INTO "data_key" VALUES('fc314768e5be119d','gAAAAABrPSudUQrBbIHRA0_tPwah7ak7JOVk2VQe4ZrXEsULbT3VzlyY2brkaoexxOn7kq4PSOXUwXfaOz0uW3QU9myuwoWlS6Y58M0svBS77blkHyWP8Q3buUCk7Ieg-UQ33-UOvDHd','2027-01-05 17:42:53.667256',NULL);
CREATE TABLE deleted_run (
	id INTEGER NOT NULL, 
	CONSTRAINT deleted_run_pkey PRIMARY KEY (id)
);
CREATE TABLE event_log (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	at DATETIME NOT NULL, 
	event TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	address TEXT, 
	dag_id TEXT, 
	run_id TEXT, 
	task_id TEXT, 
	map_index INTEGER, 
	extra TEXT
);
CREATE TABLE gpu_usage (
	attempt INTEGER NOT NULL, 
	dag_id TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	pool TEXT NOT NULL, 
	gpus DOUBLE NOT NULL, 
	start_date DATETIME NOT NULL, 
	end_date DATETIME NOT NULL, 
	gpu_utilization DOUBLE, team TEXT, user TEXT, 
	CONSTRAINT gpu_usage_pkey PRIMARY KEY (attempt)
);
CREATE TABLE heartbeat (
	component TEXT NOT NULL, 
	at DATETIME NOT NULL, 
	CONSTRAINT heartbeat_pkey PRIMARY KEY (component)
);
INSERT INTO "heartbeat" VALUES('scheduler','2027-01-05 17:42:53.669588');
CREATE TABLE imported_dag (
	dag_id TEXT NOT NULL, 
	has_moved BOOLEAN NOT NULL, 
	warning TEXT, 
	CONSTRAINT imported_dag_pkey PRIMARY KEY (dag_id), 
	CONSTRAINT imported_dag_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE
);
CREATE TABLE imported_entry (
	name TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	CONSTRAINT imported_entry_pkey PRIMARY KEY (name)
);
CREATE TABLE imported_event (
	airflow_id INTEGER NOT NULL, 
	at DATETIME NOT NULL, 
	event_row INTEGER NOT NULL, 
	CONSTRAINT imported_event_pkey PRIMARY KEY (airflow_id, at)
);
CREATE TABLE imported_run (
	dag_id TEXT NOT NULL, 
	run_id TEXT NOT NULL, 
	run_row INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	size INTEGER NOT NULL, 
	CONSTRAINT imported_run_pkey PRIMARY KEY (dag_id, run_id), 
	CONSTRAINT imported_run_dag_id_fkey FOREIGN KEY(dag_id) REFERENCES dag (dag_id) ON DELETE CASCADE
);
CREATE TABLE inquiry (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	component TEXT NOT NULL, 
	question TEXT NOT NULL, 
	answer TEXT, 
	asked_at DATETIME NOT NULL
);
CREATE TABLE installation (
	name TEXT NOT NULL, 
	signing_key TEXT NOT NULL, 
	generation INTEGER NOT NULL, 
	leader TEXT, 
	beat INTEGER NOT NULL, 
	CONSTRAINT installation_pkey PRIMARY KEY (name)
);
INSERT INTO "installation" VALUES('20e9424841c5','359c28d6a67e0cc8d67fa16ff7aaea641a3e505a66d8cecca3e10520f0445fc2',1,'test',1);
CREATE TABLE kept_state (
	owner TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	expires_at DATETIME, 
	run INTEGER, 
	CONSTRAINT kept_state_pkey PRIMARY KEY (owner, "key"), 
	CONSTRAINT kept_state_run_fkey FOREIGN KEY(run) REFERENCES dag_run (id) ON DELETE CASCADE
);
CREATE TABLE login_code (
	code TEXT NOT NULL, 
	username TEXT NOT NULL, 
	expires_at DATETIME NOT NULL, 
	CONSTRAINT login_code_pkey PRIMARY KEY (code), 
	CONSTRAINT login_code_username_fkey FOREIGN KEY(username) REFERENCES account (username) ON DELETE CASCADE
);
CREATE TABLE metric (
	attempt INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	step BIGINT NOT NULL, 
	value DOUBLE, 
	at DATETIME NOT NULL, 
	CONSTRAINT metric_pkey PRIMARY KEY (attempt, name, step)
);
CREATE TABLE pool (
	name TEXT NOT NULL, 
	slots INTEGER NOT NULL, 
	description TEXT, 
	counts_gpus BOOLEAN DEFAULT 0 NOT NULL, 
	include_deferred BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT pool_pkey PRIMARY KEY (name)
);
INSERT INTO "pool" VALUES('default_pool',-1,'Default pool',0,0);
CREATE TABLE question (
	id INTEGER NOT NULL, 
	run INTEGER NOT NULL, 
	task_id TEXT NOT NULL, 
	map_index INTEGER NOT NULL, 
	details TEXT NOT NULL, 
	asked_at DATETIME NOT NULL, 
	answer TEXT, 
	answered_by TEXT, 
	answered_at DATETIME, 
	CONSTRAINT question_pkey PRIMARY KEY (id)
);
CREATE TABLE rayflow_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT rayflow_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "rayflow_version" VALUES('0013');
CREATE TABLE run_event (
	run INTEGER NOT NULL, 
	event_id INTEGER NOT NULL, 
	CONSTRAINT run_event_pkey PRIMARY KEY (run, event_id), 
	CONSTRAINT run_event_event_id_fkey FOREIGN KEY(event_id) REFERENCES asset_event (id) ON DELETE CASCADE, 
	CONSTRAINT run_event_run_fkey FOREIGN KEY(run) REFERENCES dag_run (id) ON DELETE CASCADE
);
CREATE TABLE signal (
	id INTEGER NOT NULL, 
	subject TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	CONSTRAINT signal_pkey PRIMARY KEY (id)
);
CREATE TABLE snapshot_commit (
	snapshot_id TEXT NOT NULL, 
	git_commit TEXT NOT NULL, 
	seen_at DATETIME NOT NULL, 
	CONSTRAINT snapshot_commit_pkey PRIMARY KEY (snapshot_id)
);
CREATE TABLE task_instance (
	run INTEGER NOT NULL, 
	task_id TEXT NOT NULL, 
	map_index INTEGER NOT NULL, 
	state VARCHAR(32), 
	try_number INTEGER NOT NULL, 
	max_tries INTEGER NOT NULL, 
	attempt_id INTEGER, 
	start_date DATETIME, 
	end_date DATETIME, 
	due_at DATETIME, 
	map_label TEXT, 
	reason TEXT, 
	first_start DATETIME, 
	resumption TEXT, 
	clears INTEGER NOT NULL, 
	reruns INTEGER NOT NULL, 
	memory BIGINT, 
	checkpoints_after INTEGER, 
	verdict TEXT, 
	note TEXT, was_stopped BOOLEAN, 
	CONSTRAINT task_instance_pkey PRIMARY KEY (run, task_id, map_index)
);
INSERT INTO "task_instance" VALUES(1,'a',-1,'success',1,0,1799170973698375,'2027-01-05 17:42:52.705561','2027-01-05 17:42:53.705561',NULL,NULL,NULL,'2027-01-05 17:42:52.705561',NULL,0,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "task_instance" VALUES(1,'b',-1,'failed',1,0,1799170973706834,'2027-01-05 17:42:52.709417','2027-01-05 17:42:53.709417',NULL,NULL,NULL,'2027-01-05 17:42:52.709417',NULL,0,0,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE task_trigger (
	id INTEGER NOT NULL, 
	run INTEGER NOT NULL, 
	task_id TEXT NOT NULL, 
	map_index INTEGER NOT NULL, 
	snapshot_id TEXT NOT NULL, 
	classpath TEXT, 
	kwargs TEXT, 
	created_at DATETIME NOT NULL, 
	owner TEXT, 
	fired TEXT, 
	CONSTRAINT task_trigger_pkey PRIMARY KEY (id)
);
CREATE TABLE team (
	name TEXT NOT NULL, 
	gpus DOUBLE NOT NULL, 
	max_gpus DOUBLE, 
	weight DOUBLE, 
	by_type TEXT NOT NULL, 
	CONSTRAINT team_pkey PRIMARY KEY (name)
);
CREATE TABLE triggerer (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	process TEXT NOT NULL, 
	beat INTEGER NOT NULL
);
CREATE TABLE upload (
	name TEXT NOT NULL, 
	snapshot_id TEXT NOT NULL, owner TEXT, team TEXT, 
	CONSTRAINT upload_pkey PRIMARY KEY (name)
);
CREATE TABLE variable (
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	description TEXT, origin TEXT, team TEXT, 
	CONSTRAINT variable_pkey PRIMARY KEY ("key")
);
INSERT INTO "variable" VALUES('名前','gAAAAABrPSud0jYB6ji7NW8JEESj2Mz1eDaf0howOzmYkeZM9J8yyTeEOa_70DesIMGf-yNNMoYLe4ooWU5wblspZbmbc_g4Lg==',NULL,NULL,NULL);
CREATE TABLE wait_log (
	id INTEGER NOT NULL, 
	wait INTEGER NOT NULL, 
	run INTEGER NOT NULL, 
	text TEXT NOT NULL, 
	CONSTRAINT wait_log_pkey PRIMARY KEY (id), 
	CONSTRAINT wait_log_run_fkey FOREIGN KEY(run) REFERENCES dag_run (id) ON DELETE CASCADE
);
CREATE TABLE "xcom" (
	run INTEGER NOT NULL, 
	task_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	map_index INTEGER NOT NULL, 
	data TEXT NOT NULL, 
	length INTEGER, 
	pushed_at DATETIME NOT NULL, 
	CONSTRAINT xcom_pkey PRIMARY KEY (run, task_id, map_index, "key")
);
INSERT INTO "xcom" VALUES(1,'a','return_value',-1,'[1, 2]',2,'2027-01-05 17:42:53.706153');
CREATE INDEX asset_uri_idx ON asset (uri);
CREATE INDEX attempt_gpu_idx ON attempt (end_date) WHERE gpus IS NOT NULL;
CREATE INDEX attempt_run_task_id_map_index_idx ON attempt (run, task_id, map_index);
CREATE INDEX attempt_unfinished_idx ON attempt (run) WHERE end_date IS NULL;
CREATE INDEX dag_file_idx ON dag (file);
CREATE INDEX event_log_dag_id_idx ON event_log (dag_id);
CREATE INDEX event_log_event_at_idx ON event_log (event, at);
CREATE INDEX question_run_idx ON question (run);
CREATE INDEX task_trigger_owner_idx ON task_trigger (owner);
CREATE INDEX task_trigger_run_idx ON task_trigger (run);
CREATE INDEX api_token_expires_at_idx ON api_token (expires_at);
CREATE INDEX api_token_username_idx ON api_token (username);
CREATE INDEX asset_event_asset_id_idx ON asset_event (asset_id);
CREATE INDEX asset_link_key_idx ON asset_link ("key");
CREATE INDEX asset_event_alias_event_id_idx ON asset_event_alias (event_id);
CREATE INDEX backfill_run_run_idx ON backfill_run (run);
CREATE INDEX dag_run_dag_id_run_after_idx ON dag_run (dag_id, run_after);
CREATE INDEX dag_run_deadline_idx ON dag_run (deadline_at) WHERE deadline_at IS NOT NULL;
CREATE INDEX dag_run_live_idx ON dag_run (dag_id, state) WHERE end_date IS NULL;
CREATE INDEX kept_state_run_idx ON kept_state (run);
CREATE INDEX run_event_event_id_idx ON run_event (event_id);
CREATE INDEX wait_log_run_idx ON wait_log (run);
CREATE INDEX wait_log_wait_idx ON wait_log (wait);
CREATE INDEX dag_version_dag_id_author_number_idx ON dag_version (dag_id, author, number);
CREATE INDEX gpu_usage_end_date_idx ON gpu_usage (end_date);
CREATE INDEX dag_run_ended_idx ON dag_run (end_date, id) WHERE end_date IS NOT NULL;
CREATE INDEX dag_run_version_id_idx ON dag_run (version_id);
CREATE INDEX attempt_reused_idx ON attempt (reused) WHERE reused IS NOT NULL;
CREATE INDEX attempt_resume_idx ON attempt (resume_key) WHERE resume_key IS NOT NULL;
CREATE UNIQUE INDEX account_identity_idx ON account (identity);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('dag_version',1);
INSERT INTO "sqlite_sequence" VALUES('dag_run',1);
COMMIT;
