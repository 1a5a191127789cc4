# The job: 88,000 prompts. docs/reference.md describes every key.
server:
  base_url: http://127.0.0.1:30000

generation:
  max_tokens: 16384
  temperature: 1.0
  top_p: 0.95
  reasoning: required
  on_truncation: keep

datasets:
  B1_glaive:
    source: glaiveai/glaive-function-calling-v2
    revision: e7f4b6456019f5d8bcb991ef0dd67d8ff23221ac
    format: glaive
    count: 10000
    turns: all
    licence: Apache-2.0

  B2_opencodeinstruct:
    source: nvidia/OpenCodeInstruct
    subset: train
    column: input
    count: 15000
    turns: first
    licence: CC-BY-4.0

  B3_magicoder:
    source: ise-uiuc/Magicoder-Evol-Instruct-110K
    revision: b0079beaa0361d82412520b873715bee59cc7dd4
    format: alpaca
    count: 10000
    turns: first
    licence: Apache-2.0

  B4_mixture_of_thoughts:
    source: open-r1/Mixture-of-Thoughts
    subset: all
    format: messages
    count: 10000
    turns: first
    licence: none stated

  B5_openthoughts:
    source: open-thoughts/OpenThoughts-114k
    format: sharegpt
    drop_system: true  # it asks for a thought markup of its own
    count: 10000
    turns: first
    licence: Apache-2.0

  B6_ultrachat:
    source: HuggingFaceH4/ultrachat_200k
    split: train_sft
    format: messages
    count: 15000
    turns: all
    licence: MIT

  B7_sharegpt:
    source: Aeala/ShareGPT_Vicuna_unfiltered
    data_files: ShareGPT_V4.3_unfiltered_cleaned_split.json  # its other file overlaps with this one
    format: sharegpt
    count: 10000
    turns: all
    licence: Apache-2.0

  B8_sweagent:
    source: nebius/SWE-agent-trajectories
    revision: 68195a1450865274106246d0d0296a1d6807b88e
    format: swe_agent
    count: 8000
    turns: random
    licence: CC-BY-4.0, Llama 3.1 terms
