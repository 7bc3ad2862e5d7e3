"""The code that the analysis commands share. No file here is a command itself."""
