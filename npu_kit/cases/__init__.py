"""From a description of a case to its tensors."""
