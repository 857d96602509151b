import sys

from kcli.cli.app import main

sys.exit(main())
