"""From a group's options to how each of its parameters is stepped, and what a step may draw."""
