"""After training: convert a drafter for SGLang, and measure how many of its drafts are accepted."""
