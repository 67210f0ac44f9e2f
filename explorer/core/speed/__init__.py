"""The single token's step: plain, compiled, or as a graph."""
