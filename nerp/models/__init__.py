"""Models: a backbone with its tuner, their forward passes, and models that are given as precomputed features."""
