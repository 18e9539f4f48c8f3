"""Reads quantised checkpoints, and quantises others, so that their weights are traced as codes."""
