"""The study of what BERT forgets when it is trained on image captions.

Each file in this folder is a command, and common/ holds the code that they share.
"""
