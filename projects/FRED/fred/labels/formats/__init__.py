"""One module for each label format. Each reads into `Labels`, which become a `Sample`."""
