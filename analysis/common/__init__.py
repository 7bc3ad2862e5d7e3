"""What the analysis commands share. Nothing here is run."""
