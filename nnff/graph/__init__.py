"""Batches of frames: neighbor lists, labels, and their tensors on a device."""
