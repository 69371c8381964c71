"""Text to token ids and back, with a model's chat template."""
