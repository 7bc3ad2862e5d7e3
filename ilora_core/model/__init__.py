"""The model: its weights, its passes and its saved forms."""
