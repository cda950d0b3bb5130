"""The trainer, its hooks and checkpoints, and the resolution of a run's settings."""
