"""`nk.drift`: find the calls from which a metric's rounding error comes."""
