"""Ready-made runs: settings, tasks and, for the small ones, a model."""
