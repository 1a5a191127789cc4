from pipeline.tune import main

raise SystemExit(main())
