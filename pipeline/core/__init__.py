"""The records, the config, the errors and the file helpers that every other package uses."""
