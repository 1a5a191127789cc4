"""The files of the output folder, which is called OUT. docs/format.md describes them and what they guarantee.

These words are used throughout the package:

- A *row* is one generated turn. A *conversation* is all the rows of one sample of a prompt.
- A *writer* is one run's access to one dataset. The writer appends each row to a *journal*, which is a JSONL file.
- A *shard* is an Arrow file of whole conversations. Its *seal* is the checksum file beside it. To *seal* conversations
  is to write them to a shard and publish both files.
- A *view* is a state.json file that lists shards, so that `datasets.load_from_disk` can open them.
- A *withheld* shard holds conversations that must not be trained on. No view lists it.
- A *share* is the part of a dataset's prompts that belongs to one rank of a run.

Start with `writer.py` to see how rows are written, and with `walk.py` to see how they are read.
"""
