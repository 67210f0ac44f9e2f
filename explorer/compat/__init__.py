"""A drop-in for scripts written for the attention_sinks package."""
