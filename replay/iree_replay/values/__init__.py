"""Element types, tensors and scalars, and their spellings as text and files. NumPy only."""
