"""From a group's options and a weight's shape to its plans. Start at `plans.py`."""
