from devsel._cli.main import main

raise SystemExit(main())
