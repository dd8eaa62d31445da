"""What the benchmark programs share. With it, they need leanstep only as a checkout."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / folder) for folder in ("src", "examples", "tests")]
