from pipeline.validate import main

raise SystemExit(main())
