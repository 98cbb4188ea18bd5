"""Labelled frames: reading, validating, storing and describing them.

`reading.read_frames` is the entry point. It detects a file's format in `readers`, finds
named labels with `labels`, applies `policy`, and returns a `dataset.Dataset` of
`frames.Frame`. `writing.write_frames` is its inverse.
"""
