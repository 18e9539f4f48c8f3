"""Finds norms, softmax, rotary embeddings and quantizations."""
