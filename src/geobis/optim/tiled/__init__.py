"""Muon on a fixed norm, and on a head: feeds parameters to `geobis.updates` as plain stacks."""
