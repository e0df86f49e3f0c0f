-- Report queries for a run of `nerp run`. Each query is appended to `common`. Image counts are means over seeds.
-- $run is the run id, and $evidence lists the evidence types in sort order.

-- name: common
WITH run_results AS (
    SELECT *, (list_position($evidence, evidence), corrector <> 'none', corrector) AS sort_key,
           nullif(concat_ws('; ', if(partial, 'partial', NULL), if(stale, 'graph changed since', NULL)), '') AS note
    FROM all_results WHERE run_id = $run
), main_results AS (
    FROM run_results WHERE ablation IS NULL
), methods AS (
    SELECT dataset, tuner, seed, corrector, evidence, sort_key FROM main_results
), means AS (
    SELECT dataset, tuner, corrector, evidence, count(*) AS seeds, avg(base) AS base, avg(novel) AS novel,
           harmonic_mean(avg(base), avg(novel)) AS hm, avg(accuracy) AS accuracy,
           max(skipped) AS skipped, max(note) AS note, sort_key, in_suite
    FROM main_results GROUP BY dataset, tuner, corrector, evidence, sort_key, in_suite
), run_predictions AS NOT MATERIALIZED (
    FROM predictions WHERE run_id = $run
), run_flips AS NOT MATERIALIZED (
    FROM flips WHERE run_id = $run
    UNION ALL BY NAME
    -- Release 0.1.0 recorded NeRP's labels only in `predictions`.
    SELECT run_predictions.*, corrector, evidence FROM run_predictions JOIN methods USING (dataset, tuner, seed)
    WHERE corrector = 'nerp' AND label <> original_label AND NOT EXISTS (FROM changes WHERE run_id = $run)
), class_priors AS (
    FROM priors WHERE run_id = $run
), map_points AS (
    SELECT *, row_number() OVER (PARTITION BY dataset, tuner, scope, rank ORDER BY path) - 1 AS point
    FROM pair_maps WHERE run_id = $run
)

-- name: results
, suite AS (
    FROM means WHERE in_suite
), average AS (
    SELECT format('mean of {}', count(*)) AS dataset, tuner, corrector, evidence, min(seeds) AS seeds,
           avg(base) AS base, avg(novel) AS novel, harmonic_mean(avg(base), avg(novel)) AS hm,
           avg(accuracy) AS accuracy, sum(skipped)::BIGINT AS skipped, max(note) AS note, sort_key
    FROM suite GROUP BY tuner, corrector, evidence, sort_key
    HAVING count(*) > 1 AND count(*) = (SELECT count(DISTINCT dataset) FROM suite)
)
SELECT * EXCLUDE (sort_key, in_suite) FROM (FROM means UNION ALL BY NAME FROM average)
ORDER BY in_suite IS NULL, dataset, tuner, sort_key

-- name: gains
, metrics AS (
    UNPIVOT means ON base, novel, hm, accuracy AS 'all' INTO NAME scope VALUE metric
), counts AS (
    SELECT dataset, tuner, corrector, evidence, scope, count(*) AS flips,
           count_if(label = true_label) AS fixed, count_if(original_label = true_label) AS broken
    FROM run_flips GROUP BY ALL
)
SELECT dataset, tuner, corrector, evidence, scope, baseline.before, metric AS after, metric - baseline.before AS gain,
       gain_low, gain_high,
       if(scope = 'hm', NULL, coalesce(COLUMNS('^(flips|fixed|broken)$'), 0) / seeds) AS '\1', note
FROM metrics
JOIN (SELECT dataset, tuner, scope, metric AS before FROM metrics WHERE corrector = 'none') AS baseline
    USING (dataset, tuner, scope)
LEFT JOIN counts USING (dataset, tuner, corrector, evidence, scope)
LEFT JOIN (SELECT * EXCLUDE (seeds, flips, fixed, broken) FROM gain_summary WHERE run_id = $run)
    USING (dataset, tuner, corrector, evidence, scope)
WHERE corrector <> 'none'
ORDER BY dataset, tuner, sort_key, list_position(['base', 'novel', 'hm', 'all'], scope)

-- name: seeds
SELECT dataset, tuner, corrector, evidence, seed, base, novel, hm, accuracy, test_images, skipped,
       others IS NOT NULL AS outlying, note
FROM main_results LEFT JOIN outlying_seeds USING (run_id, dataset, tuner, corrector, evidence, seed)
ORDER BY dataset, tuner, sort_key, seed

-- name: ablations
, unablated AS (
    SELECT dataset, tuner, evidence, coalesce(novel, accuracy) AS metric FROM means WHERE corrector = 'nerp'
)
SELECT dataset, tuner, ablation, evidence, count(*) AS seeds, avg(base) AS base, avg(novel) AS novel,
       harmonic_mean(avg(base), avg(novel)) AS hm, avg(accuracy) AS accuracy,
       avg(coalesce(novel, accuracy) - metric) AS change, max(note) AS note
FROM run_results LEFT JOIN unablated USING (dataset, tuner, evidence) WHERE ablation IS NOT NULL
GROUP BY dataset, tuner, ablation, evidence, sort_key ORDER BY dataset, tuner, sort_key, ablation

-- name: pairs
, mistakes AS (
    SELECT dataset, tuner, seed, scope, true_label, original_label AS label, count(*) AS images
    FROM run_predictions WHERE true_label <> original_label GROUP BY ALL
), asymmetries AS (
    SELECT dataset, tuner, scope, least(true_label, label) AS low, greatest(true_label, label) AS high,
           sum(if(true_label < label, images, -images)) AS asymmetry
    FROM mistakes GROUP BY ALL HAVING asymmetry <> 0
), top_pairs AS (
    SELECT dataset, tuner, scope, if(asymmetry > 0, low, high) AS class_a, if(asymmetry > 0, high, low) AS class_b,
           row_number() OVER (PARTITION BY dataset, tuner, scope ORDER BY abs(asymmetry) DESC, low, high) AS rank
    FROM asymmetries QUALIFY rank <= 12
), cells AS (
    SELECT *, class_a AS true_label, class_b AS label, true AS forward FROM top_pairs
    UNION ALL SELECT *, class_b, class_a, false FROM top_pairs
), cell_counts AS (
    SELECT cells.*, seed, corrector, evidence, images AS before, images AS after
    FROM cells JOIN mistakes USING (dataset, tuner, scope, true_label, label) JOIN methods USING (dataset, tuner, seed)
    UNION ALL
    SELECT cells.*, seed, corrector, evidence, 0, if(run_flips.label = cells.label, 1, -1)
    FROM cells JOIN run_flips USING (dataset, tuner, scope, true_label)
    WHERE cells.label IN (run_flips.label, original_label)
)
SELECT dataset, tuner, scope, corrector, evidence, class_a, class_b,
       sum(if(forward, before, 0)) / seeds AS a_as_b_before, sum(if(forward, 0, before)) / seeds AS b_as_a_before,
       sum(if(forward, after, 0)) / seeds AS a_as_b_after, sum(if(forward, 0, after)) / seeds AS b_as_a_after
FROM cell_counts JOIN means USING (dataset, tuner, corrector, evidence)
GROUP BY dataset, tuner, scope, corrector, evidence, class_a, class_b, seeds, sort_key, rank
ORDER BY dataset, tuner, scope, sort_key, rank

-- name: classes
, flip_deltas AS (
    -- A flip adds one prediction to its corrected class and removes one from its original class.
    SELECT dataset, tuner, seed, scope, corrector, evidence, true_label,
           unnest([label, original_label]) AS class_name, unnest([1, -1]) AS count_delta
    FROM run_flips
), class_deltas AS (
    SELECT dataset, tuner, seed, scope, corrector, evidence, class_name,
           sum(count_delta) AS predicted_delta, sum(if(class_name = true_label, count_delta, 0)) AS correct_delta
    FROM flip_deltas GROUP BY ALL
), true_counts AS (
    SELECT dataset, tuner, seed, scope, true_label AS class_name,
           count(*) AS true_count, count_if(original_label = true_label) AS correct
    FROM run_predictions GROUP BY ALL
), predicted_counts AS (
    SELECT dataset, tuner, seed, scope, original_label AS class_name, count(*) AS predicted_count
    FROM run_predictions GROUP BY ALL
)
SELECT dataset, tuner, scope, corrector, evidence, class_name, avg(coalesce(true_count, 0)) AS images,
       avg(coalesce(predicted_count, 0) + coalesce(predicted_delta, 0)) AS predicted,
       100 * sum(correct + coalesce(correct_delta, 0)) / sum(true_count) AS recall
FROM class_priors JOIN methods USING (dataset, tuner, seed)
LEFT JOIN true_counts USING (dataset, tuner, seed, scope, class_name)
LEFT JOIN predicted_counts USING (dataset, tuner, seed, scope, class_name)
LEFT JOIN class_deltas USING (dataset, tuner, seed, scope, corrector, evidence, class_name)
GROUP BY dataset, tuner, scope, corrector, evidence, class_name, label, sort_key
ORDER BY dataset, tuner, scope, sort_key, label

-- name: priors
SELECT dataset, tuner, scope, class_name, avg(COLUMNS('^(text|image)'))
FROM class_priors GROUP BY dataset, tuner, scope, class_name, label ORDER BY dataset, tuner, scope, label

-- name: diagnostics
SELECT dataset, tuner, scope, class_name, is_base, avg(COLUMNS('logit|shift'))
FROM class_diagnostics WHERE run_id = $run
GROUP BY dataset, tuner, scope, class_name, is_base, label ORDER BY dataset, tuner, scope, label

-- name: logit_variances
, by_seed AS (
    SELECT dataset, tuner, scope, seed, var_pop(mean_logit) AS variance,
           var_pop(zero_shot_mean_logit) AS zero_shot_variance
    FROM class_diagnostics WHERE run_id = $run GROUP BY ALL
)
SELECT dataset, tuner, scope, avg(COLUMNS('variance')) FROM by_seed GROUP BY dataset, tuner, scope

-- name: maps
SELECT dataset, tuner, scope, seed, rank, class_a, class_b, x, y,
       coalesce(list_position([class_a, class_b], true_label), 3) - 1 AS true_index,
       coalesce(list_position([class_a, class_b], original_label), 3) - 1 AS original_index
FROM map_points ORDER BY dataset, tuner, scope, rank, point

-- name: map_flips
SELECT dataset, tuner, scope, corrector, evidence, rank, point,
       coalesce(list_position([class_a, class_b], label), 3) - 1 AS corrected_index
FROM map_points JOIN run_flips USING (dataset, tuner, seed, scope, path)

-- name: calibrations
-- Counts of labelled images are integers; sums of probabilities or weights are not.
, count_types AS (
    SELECT dataset, tuner, scope, evidence, seed, bool_or(wins % 1 <> 0 OR losses % 1 <> 0) AS expected
    FROM calibration_surface WHERE run_id = $run GROUP BY ALL
)
SELECT dataset, tuner, scope, evidence, seed, isinf(tau) AS declined,
       if(declined, NULL, COLUMNS('^(tau|delta|intercept)$')) AS '\1',
       text_form, image_form, edges, images, wins, losses, expected, reason, edges_blocked, edges_against_prior,
       min_entropy, max_confidence, if(coalesce(min_entropy, max_confidence) IS NULL, NULL, rule) AS rule
FROM calibrations LEFT JOIN count_types USING (dataset, tuner, scope, evidence, seed)
WHERE run_id = $run AND ablation IS NULL
ORDER BY dataset, tuner, scope, list_position($evidence, evidence), seed

-- name: surfaces
SELECT dataset, tuner, scope, evidence, seed, tau, delta, wins, losses
FROM calibration_surface WHERE run_id = $run AND isfinite(tau) AND isfinite(delta) ORDER BY ALL

-- name: kept_edges
SELECT dataset, tuner, scope, evidence, seed, from_class, to_class, delta, wins, losses, source
FROM calibration_edges WHERE run_id = $run ORDER BY ALL

-- name: graphs
SELECT DISTINCT dataset, scope, name, version, source, model, classes, edges
FROM graphs_used JOIN graph_history USING (name, version) WHERE run_id = $run

-- name: examples
-- Ordering by the hash of the path gives an unbiased sample, with the same examples across correctors where possible.
, outcomes AS (
    SELECT *, label = true_label AS fixed FROM run_flips WHERE true_label IN (label, original_label)
), sampled AS (
    FROM outcomes QUALIFY row_number() OVER (
        PARTITION BY dataset, tuner, scope, corrector, evidence, fixed ORDER BY hash(path), seed
    ) <= 36
), distinct_images AS (
    SELECT DISTINCT ON (dataset, tuner, scope, corrector, evidence, fixed, path) * FROM sampled ORDER BY seed
)
SELECT dataset, tuner, scope, corrector, evidence, fixed, path, seed, original_label, label, margin, prior_gap,
       row_number() OVER (PARTITION BY dataset, tuner, scope, corrector, evidence, fixed ORDER BY hash(path)) AS rank
FROM distinct_images QUALIFY rank <= 12 ORDER BY rank, dataset, tuner, scope, corrector, evidence, fixed

-- name: skipped
SELECT DISTINCT dataset, path, reason FROM skipped_images WHERE run_id = $run ORDER BY ALL

-- name: leaked
SELECT DISTINCT dataset, test_path, training_path FROM leaked_images WHERE run_id = $run ORDER BY ALL

-- name: failures
SELECT DISTINCT error FROM failures WHERE run_id = $run ORDER BY ALL
