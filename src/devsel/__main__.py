from devsel._cli import main

raise SystemExit(main())
