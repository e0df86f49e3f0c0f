-- Graphs

CREATE VIEW graph_versions AS
SELECT name, version, version = max(version) OVER (PARTITION BY name) AS is_current, created_at,
       source, model, prompt_hash, len(classes) AS class_count, len(edges) AS edge_count,
       pinned, banned, classes_file, pairs_file, settings, digest
FROM graph_history;

CREATE VIEW graph_edges AS
WITH edges AS (
    SELECT name, source, pinned, unnest(edges) AS pair
    FROM graph_history SEMI JOIN (SELECT * FROM graph_versions WHERE is_current) AS latest USING (name, version)
)
SELECT name, pair[first] AS class_a, pair[3 - first] AS class_b, source, list_contains(pinned, pair) AS pinned
FROM edges, (VALUES (1), (2)) AS directions(first);

CREATE VIEW graph_answers AS
SELECT name, version, unnest(answers, max_depth := 2) FROM graph_history;

CREATE VIEW graph_mentions AS
SELECT name, version, class_name, unnest(named) AS named, unnest(range(1, len(named) + 1)) AS rank
FROM graph_answers;

-- Results

CREATE MACRO harmonic_mean(a, b) AS 2 * a * b / greatest(a + b, 1e-9);

CREATE MACRO model_name(tuner, checkpoint) AS
CASE tuner
    WHEN 'zeroshot' THEN 'Zero-shot' WHEN 'finetuned' THEN 'Fine-tuned' WHEN 'arrays' THEN 'Own model'
    WHEN 'coop' THEN 'CoOp' WHEN 'cocoop' THEN 'CoCoOp' WHEN 'maple' THEN 'MaPLe' WHEN 'promptsrc' THEN 'PromptSRC'
    WHEN 'tcp' THEN 'TCP' WHEN 'mma' THEN 'MMA' WHEN 'mmrl' THEN 'MMRL' ELSE tuner
END || CASE WHEN checkpoint IS NULL THEN '' ELSE ' checkpoint' END;

CREATE MACRO correction_name(corrector, evidence, calibration) AS
CASE corrector WHEN 'none' THEN '' WHEN 'nerp' THEN ' + NeRP' WHEN 'pool' THEN ' + pool head' ELSE ' + ' || corrector END
|| CASE
    WHEN corrector = 'none' THEN ''
    WHEN calibration = 'paper' THEN ' (paper''s calibration, validation labels)'
    WHEN evidence = 'none' THEN ' (no images)'
    WHEN evidence = 'fixed' THEN ' (given thresholds)'
    WHEN evidence = 'base' THEN ' (base labels)'
    WHEN evidence = 'pool' THEN ' (unlabelled pool)'
    WHEN evidence = 'novel-val' THEN ' (pool and novel labels)'
    WHEN evidence = 'test-pool' THEN ' (unlabelled test images)'
END;

-- The sort key of result rows: the uncorrected model first, then each corrector in order of increasing evidence.
CREATE MACRO method_order(corrector, evidence) AS (
    corrector <> 'none', corrector <> 'nerp', corrector,
    list_position(['none', 'fixed', 'base', 'pool', 'novel-val', 'test-pool'], evidence)
);

CREATE VIEW all_results AS
WITH outdated AS (
    SELECT DISTINCT run_id, dataset, true AS is_outdated
    FROM graphs_used AS used JOIN graph_versions AS latest ON latest.name = used.name AND latest.is_current
    WHERE used.digest <> latest.digest
), run_settings AS (
    SELECT * EXCLUDE (graph_source), graph_source AS run_graph_source, options ->> 'checkpoint' AS checkpoint,
           coalesce(options ->> 'calibration', 'auto') AS run_calibration
    FROM runs
)
SELECT run_id, dataset, tuner, seed, protocol, corrector, evidence,
       coalesce(scores.graph_source, run_graph_source) AS graph_source,
       base, novel, harmonic_mean(base, novel) AS hm, accuracy,
       backbone, source, partial, corrector = 'nerp' AND is_outdated IS NOT NULL AS stale,
       test_images, flips, skipped, setup, folder, finished_at, ablation,
       folder IS NULL AND list_contains(suite, dataset) AS in_suite, len(suite) AS suite_size,
       name, checkpoint, settings, coalesce(scores.inputs, setup) AS inputs,
       CASE WHEN evidence = 'fixed' THEN 'fixed' WHEN corrector = 'nerp' THEN run_calibration END AS calibration,
       model_name(tuner, checkpoint) || correction_name(corrector, evidence, calibration) AS method,
       coalesce(class_balance, 'unknown') AS class_balance
FROM scores JOIN run_settings USING (run_id) LEFT JOIN outdated USING (run_id, dataset);

CREATE VIEW results AS
SELECT * EXCLUDE (ablation, in_suite, suite_size) FROM all_results WHERE ablation IS NULL;

CREATE VIEW ablations AS
SELECT * EXCLUDE (in_suite, suite_size) FROM all_results WHERE ablation IS NOT NULL;

-- Gains in percentage points, with paired 95% confidence intervals: an image counts +1 if fixed and −1 if broken.

CREATE VIEW gains AS
WITH paired AS (
    SELECT *, 100 * (fixed - broken) / images AS gain,
           196 * sqrt(fixed + broken - (fixed - broken) ** 2 / images) / images AS half_width
    FROM changes WHERE images > 0
)
SELECT * EXCLUDE (half_width), gain - half_width AS gain_low, gain + half_width AS gain_high FROM paired;

-- The 97.5% quantile of Student's t: tabulated below 5 degrees of freedom, otherwise a series accurate to 0.001.
CREATE MACRO student_t(df) AS
CASE WHEN df < 5 THEN [12.7062, 4.3027, 3.1824, 2.7764][df]
     ELSE 1.95996 + 2.37227 / df + 2.8225 / df ** 2 + 2.5558 / df ** 3 + 1.5895 / df ** 4 END;

-- The half-width of the confidence interval of the mean over seeds, from each seed's `gain` and `half_width`.
-- All seeds use the same test images, so more seeds reduce only the between-seed component.
CREATE MACRO reach_over_seeds(gain, half_width) AS
sqrt(avg(half_width ** 2) + coalesce(student_t(count(*) - 1) ** 2 * var_samp(gain), 0) / count(*));

CREATE VIEW gain_summary AS
WITH means AS (
    SELECT run_id, dataset, tuner, corrector, evidence, scope, count(*) AS seeds,
           avg(flips) AS flips, avg(fixed) AS fixed, avg(broken) AS broken, avg(gain) AS gain,
           reach_over_seeds(gains.gain, gain_high - gains.gain) AS half_width
    FROM gains GROUP BY run_id, dataset, tuner, corrector, evidence, scope
)
SELECT * EXCLUDE (half_width), gain - half_width AS gain_low, gain + half_width AS gain_high FROM means;

-- A seed is an outlier if it differs from the mean of the other seeds by over 5 points and 3 standard deviations.
CREATE VIEW outlying_seeds AS
WITH seed_accuracies AS (
    SELECT run_id, dataset, tuner, corrector, evidence, seed, coalesce(novel, accuracy) AS figure FROM results
)
SELECT candidate.*, avg(other.figure) AS others
FROM seed_accuracies AS candidate JOIN seed_accuracies AS other USING (run_id, dataset, tuner, corrector, evidence)
WHERE other.seed <> candidate.seed
GROUP BY ALL
HAVING count(*) > 1 AND abs(candidate.figure - others) > greatest(5, 3 * stddev_samp(other.figure));

-- The paper's tables. Only results with the same `inputs` are averaged. If a dataset was rerun with the same
-- settings but different inputs, such as an edited class list, its earlier results are excluded.

CREATE VIEW latest_results AS
WITH current AS (
    SELECT dataset, folder, tuner, arg_max(inputs, finished_at) AS inputs
    FROM all_results GROUP BY dataset, folder, tuner, coalesce(settings, setup)
)
SELECT * FROM all_results AS candidate
WHERE EXISTS (
    FROM current WHERE (dataset, tuner, inputs) = (candidate.dataset, candidate.tuner, candidate.inputs)
    AND folder IS NOT DISTINCT FROM candidate.folder
)
QUALIFY row_number() OVER (
    PARTITION BY inputs, dataset, folder, tuner, seed, corrector, evidence, ablation ORDER BY finished_at DESC
) = 1;

CREATE VIEW dataset_summary AS
SELECT protocol, source, arg_max(backbone, finished_at) AS backbone, dataset, tuner, corrector, ablation, evidence,
       graph_source, count(*) AS seeds, avg(base) AS base, avg(novel) AS novel,
       harmonic_mean(avg(base), avg(novel)) AS hm, avg(accuracy) AS accuracy,
       stddev_samp(base) AS base_sd, stddev_samp(novel) AS novel_sd, stddev_samp(accuracy) AS accuracy_sd,
       partial, bool_or(stale) AS stale, max(skipped) AS skipped, arg_max(setup, finished_at) AS setup,
       folder, in_suite, suite_size, inputs, method, arg_max(name, finished_at) AS name,
       arg_max(settings, finished_at) AS settings
FROM latest_results
GROUP BY inputs, protocol, source, graph_source, partial, suite_size,
         dataset, folder, in_suite, tuner, corrector, ablation, evidence, method
ORDER BY dataset, folder, tuner, min(min(finished_at)) OVER (PARTITION BY dataset, folder, tuner, inputs), inputs,
         ablation NULLS FIRST, method_order(corrector, evidence);

CREATE VIEW summary AS
SELECT dataset, coalesce(settings, 'setup ' || setup) AS settings, method, seeds, base, novel, hm, accuracy
FROM dataset_summary WHERE ablation IS NULL;

CREATE VIEW average_summary AS
WITH means AS (
    SELECT protocol, source, max(backbone) AS backbone, tuner, corrector, ablation, evidence,
           string_agg(DISTINCT graph_source, ', ' ORDER BY graph_source) AS graph_source,
           count(DISTINCT dataset) AS datasets, suite_size, count(DISTINCT dataset) = suite_size AS complete,
           min(seeds) AS seeds, avg(base) AS base, avg(novel) AS novel,
           harmonic_mean(avg(base), avg(novel)) AS hm, avg(accuracy) AS accuracy,
           partial, bool_or(stale) AS stale, sum(skipped)::BIGINT AS skipped, setup,
           max(method) AS method, max(settings) AS settings
    FROM dataset_summary WHERE in_suite
    GROUP BY setup, protocol, source, partial, suite_size, tuner, corrector, ablation, evidence
), per_seed AS (
    SELECT setup, tuner, corrector, ablation, evidence, seed, count(*) AS datasets,
           avg(base) AS base, avg(novel) AS novel, avg(accuracy) AS accuracy
    FROM latest_results WHERE in_suite GROUP BY ALL
)
-- The standard deviations are over the seeds that every dataset has.
SELECT m.*, stddev_samp(s.base) AS base_sd, stddev_samp(s.novel) AS novel_sd, stddev_samp(s.accuracy) AS accuracy_sd
FROM means AS m LEFT JOIN per_seed AS s
  ON (s.setup, s.tuner, s.corrector, s.evidence, s.datasets) = (m.setup, m.tuner, m.corrector, m.evidence, m.datasets)
 AND s.ablation IS NOT DISTINCT FROM m.ablation
GROUP BY ALL;
