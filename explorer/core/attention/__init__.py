"""Attention in three forms, and the plan of a pass that each is given."""
