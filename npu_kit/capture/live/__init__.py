"""`nk.watch`: intercept the calls of a running program, and copy a sample of them for the judge."""
