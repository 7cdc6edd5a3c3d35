import sys

from distmm.cli.main import main

sys.exit(main())
