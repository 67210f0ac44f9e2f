"""What a run leaves behind, and its saved form. Plain numpy: no model is needed to read it."""
