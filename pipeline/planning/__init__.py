"""Choose a sample of each source's prompts, and freeze it as the dataset's plan."""
