"""Reading the answer that a prediction states, and the metrics. Nothing here imports torch."""
