from pipeline.capture import main

raise SystemExit(main())
