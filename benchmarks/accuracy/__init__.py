"""Accuracy of the correctors on real images, through the evaluation flow."""
