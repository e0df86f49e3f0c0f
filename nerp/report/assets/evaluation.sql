-- Report queries for a run of `nerp evaluate`. $run is the run id.

-- name: results
SELECT model, backbone, evaluations.* EXCLUDE (run_id, model)
FROM evaluations JOIN runs USING (run_id) WHERE run_id = $run

-- name: classes
SELECT * EXCLUDE (run_id, dataset) FROM evaluation_classes WHERE run_id = $run ORDER BY recall, class_name

-- name: confusions
SELECT true_label, label, images FROM confusions WHERE run_id = $run ORDER BY images DESC, true_label, label

-- name: mistakes
SELECT path, true_label, label, score, original_label, unknown
FROM predictions WHERE run_id = $run AND label <> true_label ORDER BY score DESC, path

-- name: skipped
SELECT path, reason FROM skipped_images WHERE run_id = $run ORDER BY count(*) OVER (PARTITION BY reason), reason, path

-- name: comparable
SELECT run_id, model, backbone, accuracy, balanced_accuracy, calibration_error
FROM evaluations JOIN runs USING (run_id)
WHERE test_set = (SELECT test_set FROM evaluations WHERE run_id = $run) ORDER BY finished_at DESC
