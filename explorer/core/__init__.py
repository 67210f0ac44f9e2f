"""Runs the model. Start at runtime/stream.py, or with docs/architecture.md."""
