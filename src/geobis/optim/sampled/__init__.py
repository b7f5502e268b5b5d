"""The sampled step, which every constrained weight takes, except a fixed norm under Muon."""
