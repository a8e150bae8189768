"""Comparing two bundles: metrics, tolerances, pairing and verdicts. Needs no IREE."""
