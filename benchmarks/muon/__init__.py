"""The race of `geobis.Muon(model)` against tuned rivals."""
