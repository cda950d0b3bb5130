"""Image I/O: rasters, bands, nodata, normalization, georeference and video."""
