from pipeline.finetune import main

raise SystemExit(main())
