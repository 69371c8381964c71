"""The rollout host: weights in, groups and evaluations out."""
