"""Reads quantized checkpoints, and quantizes others, so that their weights are traced as codes."""
