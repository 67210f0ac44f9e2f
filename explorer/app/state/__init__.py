"""What is asked for, the runs that answer it, and the worker that computes them. No widgets."""
