"""Targets, flags, instrumentation and the compile cache. Alone imports `iree.compiler`."""
