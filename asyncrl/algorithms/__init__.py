"""One file for each algorithm. They use the public API alone."""
