-- Each table is populated from the Parquet records of the same name. The database reference describes the columns.

CREATE TABLE runs (
    run_id VARCHAR, started_at TIMESTAMP, finished_at TIMESTAMP, status VARCHAR,
    setup VARCHAR, protocol VARCHAR, source VARCHAR, suite VARCHAR[], backbone VARCHAR,
    device VARCHAR, "precision" VARCHAR, graph_source VARCHAR, partial BOOLEAN,
    options VARCHAR, work VARCHAR, version VARCHAR, name VARCHAR, settings VARCHAR
);

CREATE TABLE scores (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, folder VARCHAR,
    corrector VARCHAR, evidence VARCHAR, ablation VARCHAR,
    base DOUBLE, novel DOUBLE, accuracy DOUBLE, test_images BIGINT, flips BIGINT, skipped BIGINT,
    inputs VARCHAR, graph_source VARCHAR, class_balance VARCHAR
);

CREATE TABLE changes (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, corrector VARCHAR, evidence VARCHAR, scope VARCHAR,
    images BIGINT, flips BIGINT, fixed BIGINT, broken BIGINT
);

CREATE TABLE priors (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, scope VARCHAR, label BIGINT, class_name VARCHAR,
    text DOUBLE, image DOUBLE, text_residual DOUBLE, image_residual DOUBLE
);

CREATE TABLE calibrations (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, evidence VARCHAR, ablation VARCHAR,
    tau DOUBLE, delta DOUBLE, intercept DOUBLE, images BIGINT, wins BIGINT, losses BIGINT, support DOUBLE,
    scope VARCHAR, text_form VARCHAR, image_form VARCHAR, edges BIGINT, reason VARCHAR,
    min_entropy DOUBLE, max_confidence DOUBLE, rule VARCHAR, edges_blocked BIGINT, edges_against_prior BIGINT
);

CREATE TABLE calibration_edges (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, evidence VARCHAR, scope VARCHAR,
    from_class VARCHAR, to_class VARCHAR, delta DOUBLE, wins DOUBLE, losses DOUBLE, source VARCHAR
);

CREATE TABLE calibration_surface (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, evidence VARCHAR, scope VARCHAR,
    tau DOUBLE, delta DOUBLE, wins DOUBLE, losses DOUBLE
);

CREATE TABLE models (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, file VARCHAR, recipe VARCHAR
);

CREATE TABLE class_diagnostics (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, scope VARCHAR, label BIGINT, class_name VARCHAR,
    is_base BOOLEAN, mean_logit DOUBLE, logit_variance DOUBLE, zero_shot_mean_logit DOUBLE,
    shift DOUBLE, shift_in_base_span DOUBLE, shift_in_span_by_chance DOUBLE
);

CREATE TABLE pair_maps (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, scope VARCHAR, rank BIGINT,
    class_a VARCHAR, class_b VARCHAR, path VARCHAR, true_label VARCHAR, original_label VARCHAR, x DOUBLE, y DOUBLE
);

CREATE TABLE evaluations (
    run_id VARCHAR, dataset VARCHAR, model VARCHAR, tuner VARCHAR, corrector VARCHAR,
    data VARCHAR, split VARCHAR, test_set VARCHAR, images BIGINT,
    accuracy DOUBLE, accuracy_low DOUBLE, accuracy_high DOUBLE, original_accuracy DOUBLE, balanced_accuracy DOUBLE,
    top_k BIGINT, top_k_accuracy DOUBLE, calibration_error DOUBLE, unknown DOUBLE,
    fitted_on BIGINT, unreadable BIGINT, unlisted BIGINT, unlisted_classes VARCHAR[], unlisted_unknown DOUBLE
);

CREATE TABLE evaluation_classes (
    run_id VARCHAR, dataset VARCHAR, class_name VARCHAR, images BIGINT, predicted BIGINT,
    "precision" DOUBLE, recall DOUBLE
);

CREATE TABLE confusions (run_id VARCHAR, dataset VARCHAR, true_label VARCHAR, label VARCHAR, images BIGINT);

CREATE TABLE graphs_used (
    run_id VARCHAR, dataset VARCHAR, name VARCHAR, version INTEGER, digest VARCHAR, scope VARCHAR
);

CREATE TABLE skipped_images (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, path VARCHAR, reason VARCHAR
);

CREATE TABLE leaked_images (run_id VARCHAR, dataset VARCHAR, test_path VARCHAR, training_path VARCHAR);

CREATE TABLE failures (run_id VARCHAR, dataset VARCHAR, seed BIGINT, error VARCHAR, traceback VARCHAR);

CREATE TABLE graph_history (
    name VARCHAR, version INTEGER, digest VARCHAR, created_at TIMESTAMP,
    source VARCHAR, model VARCHAR, prompt_hash VARCHAR, classes_file VARCHAR, pairs_file VARCHAR, settings VARCHAR,
    classes VARCHAR[], edges VARCHAR[][], pinned VARCHAR[][], banned VARCHAR[][],
    answers STRUCT(
        class_name VARCHAR, named VARCHAR[], raw VARCHAR,
        dropped_unknown INTEGER, dropped_repeated INTEGER, dropped_self INTEGER
    )[]
);

-- These two tables are replaced by views of their Parquet files, if any exist.

CREATE TABLE predictions (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, scope VARCHAR,
    path VARCHAR, true_label VARCHAR, original_label VARCHAR, label VARCHAR, score DOUBLE, unknown BOOLEAN
);

CREATE TABLE flips (
    run_id VARCHAR, dataset VARCHAR, tuner VARCHAR, seed BIGINT, corrector VARCHAR, evidence VARCHAR, scope VARCHAR,
    path VARCHAR, true_label VARCHAR, original_label VARCHAR, label VARCHAR, margin DOUBLE, prior_gap DOUBLE
);
