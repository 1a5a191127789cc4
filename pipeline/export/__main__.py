from pipeline.export import main

raise SystemExit(main())
