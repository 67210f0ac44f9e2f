"""Measurements of a model that need passes of their own."""
