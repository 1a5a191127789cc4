"""Merge the generations of a conversation into as few rows as keep the context of every loss token.

In a tool loop, each request begins with the previous request and its reply, token for token. A row for each generation
would repeat that history, and the trainer would store hidden states for every copy. So a generation is appended to an
earlier row if its prompt starts with exactly that row's tokens. The row then has a span of loss for each generation.

A new user turn usually starts a new row, because the chat template then drops the earlier reasoning. Where a session
forks, the first branch continues the row. The second branch starts a new row, in which the shared replies are only
context, so they are trained on once.
"""

from collections.abc import Sequence

from pipeline.store.schema import Record, mask_of


def merged(generations: Sequence[Record]) -> list[Record]:
    """Return the rows. Each is its last generation's record, with a `loss_mask` that covers the earlier ones too.

    A merged row is as long as its last generation. So if each generation has been cut to --max-length, so has each row.
    """
    rows: list[Record] = []
    tokens: list[bytes] = []  # of each row
    for record in generations:
        own = record["input_ids"].tobytes()
        prompt_end = record["prompt_tokens"] * record["input_ids"].itemsize
        starts = (index for index, earlier in enumerate(tokens) if own.startswith(earlier, 0, prompt_end))
        if (index := max(starts, key=lambda one: len(tokens[one]), default=None)) is None:
            rows.append(record)
            tokens.append(own)
        else:
            mask = mask_of(rows[index]) + mask_of(record)[rows[index]["seq_len"] :]
            rows[index], tokens[index] = {**record, "loss_mask": mask}, own
    return rows
