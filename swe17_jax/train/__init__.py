"""The trainer: groups in, weights out."""
