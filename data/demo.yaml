# The demo's job: B1_glaive from a local file, with replies short enough for the toy model.
generation:
  max_tokens: 128

datasets:
  B1_glaive:
    source: glaive_demo.jsonl
    format: glaive
    turns: all
    licence: that of this project
