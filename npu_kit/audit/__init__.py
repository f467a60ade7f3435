"""Hunt for faults: the cases to try, the cause of a failure, and its smallest case."""
