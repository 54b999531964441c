"""`python -m qwlab`."""

import sys

from qwlab.cli import main

sys.exit(main())
