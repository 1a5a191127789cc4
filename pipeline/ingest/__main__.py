from pipeline.ingest import main

raise SystemExit(main())
