"""What the tests of `ingest` share: a tokenizer for the stand-in's language, and the command."""

import json

from lab.standin import language
from support import write_jsonl

STAND_IN_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content or '' }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|><think>{{ '' if thinking else '</think>' }}{% endif %}"
)


def save_tokenizer(folder, template):
    """The stand-in's tokenizer, as transformers loads one."""
    from tokenizers import AddedToken, Tokenizer, models

    vocabulary = {tag: number for number, tag in enumerate(language.TAGS)}
    vocabulary |= {f"[UNUSED{number}]": number for number in range(len(language.TAGS), language.FIRST_BYTE)}
    vocabulary |= {f"<0x{byte:02X}>": language.FIRST_BYTE + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in language.TAGS])
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, "eos_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def ingest(project, rows, tokenizer, *flags, code=0):
    old = write_jsonl(project.folder / "old.jsonl", rows)
    result = project("ingest", old, "--config", project.config, "--dataset", "d", "--tokenizer", tokenizer, *flags)
    assert result.code == code, result.text
    return result
