"""The bundle file: records, codec, writer, reader and recovery. Needs no IREE."""
