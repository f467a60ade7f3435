"""Grids of cases, and the workers that run them. Only the command line imports this."""
