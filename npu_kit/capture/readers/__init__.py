"""Read a call of a torch or torch_npu function as a call of a catalogue op."""
