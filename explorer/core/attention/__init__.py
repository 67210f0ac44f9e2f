"""Attention in three forms: with its weights, fused, and for a single token."""
