"""Redaction and the journal: all that happens to a frame before it may be forwarded."""
