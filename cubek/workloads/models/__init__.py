"""A language model's matmuls, from its Hugging Face config."""
