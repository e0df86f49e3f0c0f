-- The rows of `nerp table`. $1 lists the selected runs, each as {run: the requested name, run_id}.
-- Runs with the same name are merged, using each dataset's latest inputs and each seed once.

WITH selected_runs AS (
    SELECT *, min(position) OVER (PARTITION BY run) AS run_order
    FROM (SELECT unnest($1, recursive := true), generate_subscripts($1, 1) AS position)
), current AS (
    SELECT *, model_name(tuner, checkpoint) AS model, concat_ws(' from ', protocol, source) AS task
    FROM selected_runs JOIN results USING (run_id)
    QUALIFY inputs = arg_max(inputs, finished_at) OVER (PARTITION BY run, task, model, dataset, folder)
), seeds AS (
    -- Each row is compared with the uncorrected model of the same run and seed.
    SELECT corrected.*, baseline.base AS base_before, baseline.novel AS novel_before, baseline.accuracy AS accuracy_before,
           gain, gain_high - gain AS half_width
    FROM current AS corrected
    JOIN (FROM results WHERE corrector = 'none') AS baseline USING (run_id, dataset, tuner, seed)
    LEFT JOIN gains ON (gains.run_id, gains.dataset, gains.seed, gains.corrector, gains.evidence, gains.scope)
                     = (corrected.run_id, corrected.dataset, corrected.seed, corrected.corrector, corrected.evidence, if(corrected.novel IS NULL, 'all', 'novel'))
    QUALIFY row_number() OVER (
        PARTITION BY run, task, corrected.dataset, corrected.folder, corrected.method, corrected.seed ORDER BY corrected.finished_at DESC
    ) = 1
), datasets AS (
    SELECT run, run_order, task, model, method, tuner, corrector, evidence, dataset, folder,
           dataset IS NOT DISTINCT FROM source AS is_source, count(*) AS seeds,
           avg(COLUMNS('^(base|novel|accuracy)(_before)?$')),
           stddev_samp(COLUMNS('^(base|novel|hm|accuracy)$')) AS '\1_sd',
           reach_over_seeds(gain, half_width) AS half_width, max(skipped) AS skipped, list(DISTINCT run_id) AS run_ids
    FROM seeds GROUP BY run, run_order, task, model, method, tuner, corrector, evidence, dataset, folder, source
), averages AS (
    SELECT run, run_order, task, model, method, tuner, corrector, evidence, count(*) AS datasets, min(seeds) AS seeds,
           avg(COLUMNS('^(base|novel|accuracy)(_before)?$')), sum(skipped)::BIGINT AS skipped, []::VARCHAR[] AS run_ids
    FROM datasets WHERE NOT is_source
    GROUP BY run, run_order, task, model, method, tuner, corrector, evidence HAVING count(*) > 1
), seed_averages AS (
    SELECT run, task, method, seed, count(*) AS datasets, avg(COLUMNS('^(base|novel|accuracy)$'))
    FROM seeds WHERE dataset IS DISTINCT FROM source GROUP BY run, task, method, seed
), deviations AS (
    -- Computed over the seeds common to all datasets.
    SELECT run, task, method, datasets, stddev_samp(COLUMNS('^(base|novel|accuracy)$')) AS '\1_sd',
           stddev_samp(harmonic_mean(base, novel)) AS hm_sd
    FROM seed_averages GROUP BY run, task, method, datasets
), table_rows AS (
    FROM datasets
    UNION ALL BY NAME
    SELECT *, 'Average of ' || datasets AS dataset FROM averages LEFT JOIN deviations USING (run, task, method, datasets)
)
SELECT run, task AS protocol, dataset, method, tuner, corrector, evidence, seeds,
       base, base_sd, novel, novel_sd, harmonic_mean(base, novel) AS hm, hm_sd, accuracy, accuracy_sd,
       if(corrector = 'none', NULL, base - base_before) AS base_change,
       if(corrector = 'none', NULL, novel - novel_before) AS novel_change,
       if(corrector = 'none', NULL, hm - harmonic_mean(base_before, novel_before)) AS hm_change,
       if(corrector = 'none', NULL, accuracy - accuracy_before) AS accuracy_change,
       coalesce(novel_change, accuracy_change) - half_width AS change_low,
       coalesce(novel_change, accuracy_change) + half_width AS change_high,
       skipped, run_ids
FROM table_rows
ORDER BY task, datasets DESC NULLS FIRST, is_source DESC, dataset, folder, run_order, model, method_order(corrector, evidence)
