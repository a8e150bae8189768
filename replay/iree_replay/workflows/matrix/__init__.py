"""Many bundles on many devices, here or on a cluster."""
