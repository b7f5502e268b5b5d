"""The rules, one to a file, each with its optimizer. `geobis.optim.rule` says what a rule is."""
