"""A toy attack, threat and model format, each in the one file that a real one would need."""
