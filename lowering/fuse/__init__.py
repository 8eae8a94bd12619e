"""From scheduler nodes to row groups, with the proof that each may run as one kernel."""
