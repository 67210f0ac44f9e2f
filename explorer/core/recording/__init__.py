"""Turns passes into a trace, and recomputes its older steps."""
