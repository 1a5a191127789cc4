from pipeline.status import main

raise SystemExit(main())
