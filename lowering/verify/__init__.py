"""From a device to a verdict: the templates, run outside a user's graph."""
