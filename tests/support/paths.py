from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA, FIXTURES = ROOT / "data", ROOT / "tests" / "fixtures"
