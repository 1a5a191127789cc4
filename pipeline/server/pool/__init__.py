"""Several servers behind one queue: their health, their concurrency, and where each request goes."""
