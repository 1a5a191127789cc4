"""The rule for columns that no format reads: a source is refused if one of them may be part of the prompt."""

import re
from functools import lru_cache

from pipeline.sources.transcript import SourceRow, Transcript, is_media

# A column is an answer or metadata if it has one of the names, or ends in one of the endings, or ends in one of the
# nouns with only nouns and qualifiers before it. So `gold_answer` is, but `student_answer` may be what is asked about.
_NAMES = """
    # no n eval_logs entry_point other extra extra_info generation_algorithm llm_judgement input_ids loss_mask canary
    attention_mask tool_choice response_format stream_options stop stop_sequences logit_bias reasoning_effort include
    chat_template_kwargs extra_body finish_reason stop_reason ability lang language generationconfig safetysettings
    generation_config safety_settings toolconfig tool_config top_p top_k min_p service_tier truncation event method
    conversation_key prompt_cache_key target_tools sampling_params userid sessionid createdat updatedat release
    environment headers tree_state author created date year number row test_cases test_list
    later_steps trajectory_format info generated rid verbosity betas output_config context_management
"""
_ENDINGS = """
    id uuid uid idx index hash type kind category domain tag origin dataset subset split licence license model provider
    version status time timestamp at ms latency duration cost score rating rank difficulty level usage meta metadata
    token count length len weight seed temperature penalty logprob reward
"""
_NOUNS = """
    answer response output completion solution label target reference reasoning rationale explanation generation cot
    chosen rejected thinking truth groundtruth gold patch test key name url endpoint
"""
_QUALIFIERS = "ground golden expected correct incorrect best final canonical generated assistant unit task file source"
_KNOWN_NAMES, _KNOWN_ENDINGS, _KNOWN_NOUNS = (frozenset(text.split()) for text in (_NAMES, _ENDINGS, _NOUNS))
_KNOWN_WORDS = _KNOWN_NOUNS | _KNOWN_ENDINGS | frozenset(_QUALIFIERS.split())
# These are labels in some sources and part of the prompt in others. A value of at most this many words is a label.
_LABEL_WORDS = {"task": 1, "user": 1, "source": 3, "topic": 3, "subject": 3}
_LONGEST_LABEL = 60
_NOTHING = re.compile(r"|true|false|null|none|nan|user|\[\]|\{\}", re.I)
_NUMBER = re.compile(r"[-+.,\d]+(e[-+]?\d+)?")


@lru_cache(maxsize=4096)
def is_answer_or_metadata(column: str) -> bool:
    words = [{word, word.removesuffix("s")} for word in re.findall(r"[^\W_]+", column)]
    if column in _KNOWN_NAMES or not words or is_media(column):
        return column in _KNOWN_NAMES
    is_known_noun = words[-1] & _KNOWN_NOUNS and all(forms & _KNOWN_WORDS for forms in words)
    return bool(is_known_noun or words[-1] & _KNOWN_ENDINGS)


def may_be_in_prompt(column: str, row: SourceRow, transcript: Transcript) -> bool:
    """Return whether an unread column is neither an answer, metadata, a label nor a copy of part of the prompt."""
    if is_answer_or_metadata(column) or _NOTHING.fullmatch(text := str(row[column]).strip()):
        return False
    is_short, is_text = len(text) <= _LONGEST_LABEL, transcript.is_text
    if is_short and len(text.split()) <= _LABEL_WORDS.get(column.rpartition("_")[2], 0):
        return False
    if _NUMBER.fullmatch(text):  # A number may be an option of a question, unless the column numbers the rows.
        return is_text and not re.match(r"column 1$|unnamed: |num_|n_", column)
    if column == "title" and (not is_text or {"context", "passage"} & {*transcript.columns}):  # The title is a label.
        return False
    if not is_text and (column in ("choices", "error") or (column == "prompt" and "prompt_id" in row)):
        return False  # The column is a logged reply, or UltraChat's copy of the first message
    return not any(text == turn.text.strip() if is_short else text in turn.text for turn in transcript.turns)
