from pipeline.serve import main

raise SystemExit(main())
