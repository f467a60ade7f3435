"""Write and read the folder that holds the results of a run."""
