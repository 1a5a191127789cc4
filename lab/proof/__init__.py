"""The stages of scripts/proof.py."""
