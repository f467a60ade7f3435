"""Plots, HTML and the explorer."""
