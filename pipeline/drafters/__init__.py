"""Drafters: check one, convert it for SGLang, prepare it for fine-tuning, and measure it on a server.

interface.py says what every kind of drafter provides, and eagle3/ is the first kind.
"""
