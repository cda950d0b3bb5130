"""The implementation of each command. Only `train` and `export` need PyTorch."""
