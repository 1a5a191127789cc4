"""What people read: the HTML report, conversations in the terminal, and a run's progress and summary."""
