"""The output store, and the writers and readers of detections."""
