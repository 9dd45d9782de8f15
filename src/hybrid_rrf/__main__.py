"""`python -m hybrid_rrf`."""

from hybrid_rrf.cli.main import main

raise SystemExit(main())
