"""The task file format."""
