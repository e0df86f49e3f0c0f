"""The corrector registry, read by the commands, the result tables and the model directory."""

# Import paths, so that `nerp --help` can list the names without importing NumPy.
CORRECTORS = {
    "none": "nerp.correctors.identity:Uncorrected",
    "nerp": "nerp.correctors.nerp.corrector:Nerp",
    "blend": "nerp.correctors.blend:Blend",
    "pool": "nerp.correctors.pool.corrector:Pool",
}

MAX_POOL_IMAGES = 100_000  # the maximum number of images that a corrector is fitted on
