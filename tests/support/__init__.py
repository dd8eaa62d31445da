"""What tests share: seeded runs, oracles, processes, and stand-ins for a GPU."""

import sys

if pytest := sys.modules.get("pytest"):  # benchmarks use this package too, without pytest
    pytest.register_assert_rewrite("support.common")
