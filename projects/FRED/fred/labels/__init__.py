"""Label formats, dataset discovery, splits, validation and tiling."""
