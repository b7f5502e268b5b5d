"""The papers' experiments. The command line and the file formats are public; these modules are not.

`settings` describes a run. `training` or `evolution` carries it out, `records` stores it, and
`report` turns records into tables. `grids` expands a config into the runs of one table.
"""
