"""Judge calls that were not made for us: those of a running program, saved ones, and those in an msprobe dump."""
