"""The HTML report. It has no script, and all text in it is escaped."""
