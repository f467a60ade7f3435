"""Read a call of a torch function as a call of a catalogue op."""
