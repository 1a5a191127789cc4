"""This folder goes on SGLang's PYTHONPATH, so it holds only the hook."""
