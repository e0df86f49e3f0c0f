"""The order of the pipeline's stages. The commands, `nerp.fit` and the deployments all run these flows."""
