"""The flight recorder for Model Context Protocol traffic."""
