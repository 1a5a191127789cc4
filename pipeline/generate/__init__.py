"""From pending prompts to stored rows: one conversation, the workers, and the run that holds them."""
