import sys

from tools.realcard.main import main

sys.exit(main())
