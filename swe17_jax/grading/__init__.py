"""Scores a submission in a sandbox, and notices attempts to cheat."""
