"""How `warmroute up` starts its workers."""

import sys

from .main import main

sys.exit(main())
