"""Runs the model. Start at stream.py, or with docs/architecture.md."""
