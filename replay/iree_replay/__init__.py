"""Record an IREE run, replay it anywhere, and be told which kernel is wrong."""
