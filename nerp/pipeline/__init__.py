"""Run models through the caches of a workspace: features, class features, the mean image and tuned models."""
