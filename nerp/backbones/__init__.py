"""Resolve, load and run pretrained vision-language models."""
