"""Decides which keys stay."""
