"""What `Muon(model)` chooses for each parameter: a role, a split and a rate."""
