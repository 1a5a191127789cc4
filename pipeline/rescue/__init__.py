"""Data that another tool made: check it, and take its good rows into OUT."""
