"""The BERT forgetting study. Each file beside this one is a command; common/ is what they share."""
