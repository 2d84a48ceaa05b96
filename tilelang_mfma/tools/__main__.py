"""`python -m tilelang_mfma.tools` is the `tilelang-mfma` command."""

from tilelang_mfma.tools.cli import main

raise SystemExit(main())
