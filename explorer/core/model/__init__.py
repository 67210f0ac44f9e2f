"""A transformers model: loading it, what each layer is, and the link to its attention."""
