"""Tracking of oriented boxes through a video."""
