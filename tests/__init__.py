"""The benchmarks use these tables and helpers too."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the oracle would otherwise try to report its use
