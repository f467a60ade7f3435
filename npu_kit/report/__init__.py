"""What people look at: plots, tables, the report of a run, and the explorer."""
