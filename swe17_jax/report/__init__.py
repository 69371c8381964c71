"""Reads a run from its store: status, metrics and scores."""
