"""`fred audit`: samples windows of a detection run for review, and estimates the true counts."""
