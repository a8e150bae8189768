"""Renderers of finished reports. They compute nothing and need no IREE."""
