"""Muon on a fixed norm, and on a head: from parameters to the plain stacks of `geobis.updates`."""
