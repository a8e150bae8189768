"""Running kernels alone, and deciding which is guilty and on which side."""
