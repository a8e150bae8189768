"""Devices, transfers, calls and application hooks. Alone imports `iree.runtime`."""
