"""Read the rows of files and of Hub data sets, and turn them into prompts."""
