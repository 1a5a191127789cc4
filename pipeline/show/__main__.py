from pipeline.show import main

raise SystemExit(main())
