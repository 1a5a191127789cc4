from pipeline.measure import main

raise SystemExit(main())
