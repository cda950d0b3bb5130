"""Lazy configs: loading, overrides, validation and serialization."""

from .loading import load_config

__all__ = ["load_config"]
