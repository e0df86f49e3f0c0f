"""The ways of tuning CLIP, each a small module over the forward pass in `nerp.backbones.nn.towers`."""
