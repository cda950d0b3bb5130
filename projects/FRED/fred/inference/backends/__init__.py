"""The backends, which map a batch of NumPy tiles to scored boxes."""
