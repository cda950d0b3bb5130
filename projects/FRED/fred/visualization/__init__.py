"""Drawing boxes, captions and text."""
