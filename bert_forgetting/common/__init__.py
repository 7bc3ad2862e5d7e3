"""The code that the commands of the BERT study share. No file here is a command itself."""
