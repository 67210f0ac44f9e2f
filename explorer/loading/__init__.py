"""From a model's name to its weights, config and tokenizer."""
