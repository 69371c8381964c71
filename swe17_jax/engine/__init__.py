"""Tokens in, samples out."""
