from pipeline.remove import main

raise SystemExit(main())
