"""Ops that users write: a formula with named axes, or a reference with an example."""
