"""From a row group to a program, and to the problem that the heuristics plan for."""
