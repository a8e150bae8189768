"""Writing a repro for IREE's own tools."""
