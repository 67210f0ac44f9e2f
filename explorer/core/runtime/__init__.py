"""Running a model over a cache, and recording what it does."""
