"""From what a kernel returned to a `Result`."""
