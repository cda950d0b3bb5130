"""The training data in Detectron2: catalog, tile cache, mapper and loader."""
