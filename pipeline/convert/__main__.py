from pipeline.convert import main

raise SystemExit(main())
