"""A GPU's code on a machine without that GPU."""
