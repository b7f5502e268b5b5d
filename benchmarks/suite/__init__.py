"""`geobis.Muon(model, steps=n)` against a tuned AdamW, on jobs of many kinds."""
