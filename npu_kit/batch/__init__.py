"""Run grids: reading them, papermill, workers and run folders."""
