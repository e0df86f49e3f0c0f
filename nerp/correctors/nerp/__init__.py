"""NeRP: class priors, the intercept, calibration and the flip, as functions on arrays."""
