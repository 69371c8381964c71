"""Task files, the built-in tasks and grading."""
