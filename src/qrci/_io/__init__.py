"""The saved-file format: its schema, writer and reader."""
