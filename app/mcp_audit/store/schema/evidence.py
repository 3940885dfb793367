"""The tables of the hash chain."""
