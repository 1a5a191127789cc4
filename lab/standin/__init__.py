"""A fake SGLang server for tests of faults and load. tests/test_contract.py checks it against real SGLang."""
