import sys

from replaysvc.cli import main

sys.exit(main())
