"""Drafters: check one, convert it for SGLang, prepare it for fine-tuning, and measure it on a server.

interface.py says what every kind of drafter provides. The kinds are eagle3/, dflash.py and dspark.py. The last two
draft a whole block of tokens in one pass, and blocks/ holds what they share.
"""
