"""A stand-in for SGLang, for faults and load. tests/test_contract.py holds it to the real one."""
