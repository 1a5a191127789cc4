datasets:
  chat:
    source: chat.jsonl
    samples: 2
    exclude: eval.jsonl
  tools:
    source: tools.jsonl
