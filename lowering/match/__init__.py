"""From an FX graph to tags on the reductions of its norms."""
