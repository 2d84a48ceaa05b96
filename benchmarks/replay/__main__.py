import sys

from benchmarks.replay.command import main

sys.exit(main())
