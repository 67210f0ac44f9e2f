"""Runs the model. Start at stream.py; docs/architecture.md follows one token through the rest."""
