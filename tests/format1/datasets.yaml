generation:
  max_tokens: 96
datasets:
  chat:
    source: chat.jsonl
  tools:
    source: tools.jsonl
    generation: {temperature: 0.6, max_tokens: 512}
