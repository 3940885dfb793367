"""The tables of findings and baselines."""
