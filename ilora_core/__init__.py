"""What data_prep, causal_lm and eval stand on. All of it is internal: docs/code.md has the map."""
