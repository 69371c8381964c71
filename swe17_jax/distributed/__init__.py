"""Meshes, sharding rules, and the processes that make up one role."""
