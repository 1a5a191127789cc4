from lab.measuring import measure


def test_the_benchmarks_own_memory_does_not_count_as_the_commands():
    held = b"x" * 200_000_000
    assert measure("true").peak_mb < len(held) / 1e6
