"""Find the reader of a function, and turn what it read into a `Recorded`."""
