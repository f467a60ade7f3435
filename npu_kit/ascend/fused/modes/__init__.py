"""References for the modes of fused ops that servers use, and that no catalogue op describes."""
