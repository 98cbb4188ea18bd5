"""Finding the labels in formats whose keys are named by the author of the file."""
