"""What people read of the data: the HTML report, and conversations in the terminal."""
