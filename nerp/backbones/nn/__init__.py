"""The forward pass of the image and text towers, in torch."""
