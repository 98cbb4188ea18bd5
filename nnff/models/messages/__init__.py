"""The second layer of `mtp`, whose moments are sums over neighbors' learned tensors."""
