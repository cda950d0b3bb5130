"""The records that all other packages exchange. They perform no I/O."""
