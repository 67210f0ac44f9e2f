"""LongBench's English and code tasks (arXiv 2308.14508), run from the user's own files."""
