"""What every check shares: the records of a call, the runner of kernels and the slicer of calls."""
