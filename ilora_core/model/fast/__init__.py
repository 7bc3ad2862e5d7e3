"""What makes training and decoding fast. It changes no result, so a reader may skip it."""
