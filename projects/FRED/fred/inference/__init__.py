"""Inference on full scenes: backends, tiling, merging, postprocessing and `Detector`."""
