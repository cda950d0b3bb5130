"""Oriented boxes from a model, for labels that are axis-aligned boxes, points or lines."""
