BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0004');
CREATE TABLE devices (
	id VARCHAR NOT NULL,
	hardware JSON NOT NULL,
	CONSTRAINT pk_devices PRIMARY KEY (id)
);
INSERT INTO "devices" VALUES('stand-in','{"id": "stand-in", "name": "a made-up GPU", "kind": "gpu", "arch": "sm_90", "origin": "simulated", "features": ["mma", "tma"], "workers": 12, "memory_bytes": 8589934592, "l2_bytes": 4194304, "memory_gb_per_s": 100.0, "vector_tflops": 1.0, "matrix_tflops": 10.0, "plane_width": 32, "max_threads_per_cube": 1024, "shared_bytes": 100000, "l1_bytes": 0, "max_grid": [2147483647, 65535, 65535]}');
CREATE TABLE job_tasks (
	job_id VARCHAR NOT NULL,
	task_id INTEGER NOT NULL,
	label VARCHAR NOT NULL,
	CONSTRAINT pk_job_tasks PRIMARY KEY (job_id, task_id),
	CONSTRAINT fk_job_tasks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id),
	CONSTRAINT fk_job_tasks_task_id FOREIGN KEY(task_id) REFERENCES tasks (id)
);
CREATE TABLE jobs (
	id VARCHAR NOT NULL,
	created_at DOUBLE NOT NULL,
	trials INTEGER NOT NULL,
	origin VARCHAR NOT NULL,
	cancelled BOOLEAN NOT NULL,
	CONSTRAINT pk_jobs PRIMARY KEY (id)
);
CREATE TABLE misses (
	device_id VARCHAR NOT NULL,
	problem_key VARCHAR NOT NULL,
	problem JSON NOT NULL,
	calls BIGINT NOT NULL,
	queued BOOLEAN NOT NULL,
	seen_at DOUBLE NOT NULL,
	CONSTRAINT pk_misses PRIMARY KEY (device_id, problem_key)
);
CREATE TABLE results (
	id INTEGER NOT NULL,
	device_id VARCHAR NOT NULL,
	problem_key VARCHAR NOT NULL,
	toolchain_key VARCHAR NOT NULL,
	measured_at DOUBLE NOT NULL,
	result JSON NOT NULL,
	CONSTRAINT pk_results PRIMARY KEY (id),
	CONSTRAINT fk_results_device_id FOREIGN KEY(device_id) REFERENCES devices (id),
	CONSTRAINT uq_results UNIQUE (device_id, problem_key, toolchain_key)
);
INSERT INTO "results" VALUES(1,'stand-in','bea8fbe1a70a2932','ec5c369477b2d9bb',1.7985987606738033295e+09,'{"device": "stand-in", "problem": {"op": "matmul", "m": 256, "n": 512, "k": 1024, "dtype": "bf16", "batch": 1, "out_dtype": "bf16", "a_layout": "row", "b_layout": "row", "align_bytes": 16, "precision": "ieee", "epilogue": "none", "scaling": "none"}, "toolchain": {"source": "made-up", "compiler": "cc 1", "torch": "2.11", "timing": "made-up"}, "finalists": [{"blueprint": {"op": "matmul", "strategy": "matmul_double_tma_cmma", "tiling": {"tile": {"m": 16, "n": 8, "k": 16}, "partition": {"m": 2, "n": 4, "k": 2}, "stage": {"m": 2, "n": 2, "k": 1}, "global_partition": {"m": 2, "n": 1, "batches": 3}}, "order": {"kind": "swizzle_col", "width": 4}, "count_plan": {"kind": "sm_first", "sm_slack": 0.25}, "pipeline_depth": 4, "split_k": 1, "atomic": false, "schedule": "tiled", "cubes_per_sm": 1, "compiler_picks": [], "knobs": {}, "requires": {"device_kind": "gpu", "features": ["tma"], "dtype": "bf16", "precision": null, "a_layout": null, "b_layout": null, "align_bytes": 16, "shared_bytes": 65536, "threads": 128, "max_m": null, "max_n": null, "max_outputs": null, "max_k": null, "max_pixels": null, "conv_pass": null, "conv_layouts": null, "depthwise": false, "pointwise": false}}, "timing": {"time_us": 50.0, "spread_us": 0.5, "host_us": 4.0, "error": 0.002}, "fingerprint": "made-up code"}], "vendor": {"time_us": 100.0, "spread_us": 1.0, "host_us": 2.0, "error": 0.001}, "trials": 20, "driver": "1.2", "no_vendor": false, "allow_atomics": true, "contended": false, "unpruned_us": null, "renewals": 0}');
CREATE TABLE table_citations (
	section VARCHAR NOT NULL,
	name VARCHAR NOT NULL,
	since_version INTEGER NOT NULL,
	value JSON NOT NULL,
	CONSTRAINT pk_table_citations PRIMARY KEY (section, name)
);
CREATE TABLE table_entries (
	id INTEGER NOT NULL,
	device_id VARCHAR NOT NULL,
	problem_key VARCHAR NOT NULL,
	measured_at DOUBLE NOT NULL,
	since_version INTEGER NOT NULL,
	until_version INTEGER,
	text VARCHAR NOT NULL,
	CONSTRAINT pk_table_entries PRIMARY KEY (id)
);
CREATE TABLE table_versions (
	version INTEGER NOT NULL,
	tag VARCHAR NOT NULL,
	created_at DOUBLE NOT NULL,
	devices JSON NOT NULL,
	entries INTEGER NOT NULL,
	changed INTEGER NOT NULL,
	held BOOLEAN NOT NULL,
	CONSTRAINT pk_table_versions PRIMARY KEY (version)
);
CREATE TABLE tasks (
	id INTEGER NOT NULL,
	device_id VARCHAR NOT NULL,
	problem_key VARCHAR NOT NULL,
	problem JSON NOT NULL,
	trials INTEGER NOT NULL,
	state VARCHAR NOT NULL,
	failures INTEGER NOT NULL,
	error VARCHAR NOT NULL,
	progress DOUBLE NOT NULL,
	new_trials INTEGER NOT NULL,
	worker_id VARCHAR,
	lease VARCHAR,
	expires_at DOUBLE,
	CONSTRAINT pk_tasks PRIMARY KEY (id)
);
CREATE TABLE trials (
	id INTEGER NOT NULL,
	device_id VARCHAR NOT NULL,
	problem_key VARCHAR NOT NULL,
	toolchain_key VARCHAR NOT NULL,
	blueprint_key VARCHAR NOT NULL,
	measured_at DOUBLE NOT NULL,
	problem JSON NOT NULL,
	toolchain JSON NOT NULL,
	blueprint JSON NOT NULL,
	samples_us JSON NOT NULL,
	vendor_samples_us JSON NOT NULL,
	state VARCHAR NOT NULL,
	detail VARCHAR NOT NULL,
	error DOUBLE,
	contended BOOLEAN NOT NULL, fingerprint VARCHAR DEFAULT '' NOT NULL,
	CONSTRAINT pk_trials PRIMARY KEY (id),
	CONSTRAINT fk_trials_device_id FOREIGN KEY(device_id) REFERENCES devices (id),
	CONSTRAINT uq_trials UNIQUE (device_id, problem_key, toolchain_key, blueprint_key)
);
INSERT INTO "trials" VALUES(1,'stand-in','bea8fbe1a70a2932','ec5c369477b2d9bb','17647f1eb5ee284f',1.79859876065041232109e+09,'{"op": "matmul", "m": 256, "n": 512, "k": 1024, "dtype": "bf16", "batch": 1, "out_dtype": "bf16", "a_layout": "row", "b_layout": "row", "align_bytes": 16, "precision": "ieee", "epilogue": "none", "scaling": "none"}','{"source": "made-up", "compiler": "cc 1", "torch": "2.11", "timing": "made-up"}','{"op": "matmul", "strategy": "matmul_double_tma_cmma", "tiling": {"tile": {"m": 16, "n": 8, "k": 16}, "partition": {"m": 2, "n": 4, "k": 2}, "stage": {"m": 2, "n": 2, "k": 1}, "global_partition": {"m": 2, "n": 1, "batches": 3}}, "order": {"kind": "swizzle_col", "width": 4}, "count_plan": {"kind": "sm_first", "sm_slack": 0.25}, "pipeline_depth": 4, "split_k": 1, "atomic": false, "schedule": "tiled", "cubes_per_sm": 1, "compiler_picks": [], "knobs": {}, "requires": {"device_kind": "gpu", "features": ["tma"], "dtype": "bf16", "precision": null, "a_layout": null, "b_layout": null, "align_bytes": 16, "shared_bytes": 65536, "threads": 128, "max_m": null, "max_n": null, "max_outputs": null, "max_k": null, "max_pixels": null, "conv_pass": null, "conv_layouts": null, "depthwise": false, "pointwise": false}}','[50.0]','[100.0]','ok','',NULL,0,'made-up code');
CREATE TABLE workers (
	id VARCHAR NOT NULL,
	name VARCHAR NOT NULL,
	device_id VARCHAR NOT NULL,
	toolchain JSON NOT NULL,
	seen_at DOUBLE NOT NULL,
	CONSTRAINT pk_workers PRIMARY KEY (id),
	CONSTRAINT fk_workers_device_id FOREIGN KEY(device_id) REFERENCES devices (id)
);
CREATE TABLE workloads (
	name_key VARCHAR NOT NULL,
	usage JSON NOT NULL,
	CONSTRAINT pk_workloads PRIMARY KEY (name_key)
);
INSERT INTO "workloads" VALUES('5357c830f94c8fd7','{"name": "/models/bert/shapes.toml", "problems": [{"op": "matmul", "m": 256, "n": 512, "k": 1024, "dtype": "bf16", "batch": 1, "out_dtype": "bf16", "a_layout": "row", "b_layout": "row", "align_bytes": 16, "precision": "ieee", "epilogue": "none", "scaling": "none"}, {"op": "conv", "input": [8, 64, 56, 40], "weight": [128, 32, 3, 5], "dtype": "fp16", "stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "groups": 2, "extra_padding": [0, 0], "layout": "channels_last", "weight_layout": "contiguous", "out_layout": "auto", "pass": "data_grad", "precision": "ieee", "epilogue": "none"}], "calls": [24, 1], "captured_us": 9000, "swept_at": 1500000000.0}');
CREATE INDEX ix_results_device_id ON results (device_id, problem_key, measured_at);
CREATE INDEX ix_jobs_created_at ON jobs (created_at);
CREATE INDEX ix_tasks_problem_key ON tasks (problem_key);
CREATE INDEX ix_tasks_state ON tasks (state);
CREATE INDEX ix_tasks_lease ON tasks (lease);
CREATE INDEX ix_job_tasks_task_id ON job_tasks (task_id);
CREATE INDEX ix_misses_device_id ON misses (device_id, queued, calls);
CREATE INDEX ix_misses_calls ON misses (calls);
CREATE INDEX ix_table_entries_device_id ON table_entries (device_id, problem_key, until_version, measured_at);
COMMIT;
