"""Each layer's keys and values, how they are stored, and their eviction."""
