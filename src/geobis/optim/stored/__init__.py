"""State outside a step: saving, loading, migrating and resetting it."""
