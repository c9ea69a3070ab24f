import sys

from gpu_health.cli import main

sys.exit(main())
