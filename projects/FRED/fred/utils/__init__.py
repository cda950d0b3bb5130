"""Exceptions, atomic files, system resources and device names."""
