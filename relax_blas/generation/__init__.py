"""Compiles causal language models, and generates text from them without torch."""
