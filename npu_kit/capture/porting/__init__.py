"""`nk.compare` and `nk.record`: find where two implementations of a model part."""
