"""Which cache policy to run within a budget of bytes."""
