"""Find and mask credentials: API keys, tokens, private keys and passwords.

The search has two steps. RE2 reads the text once and reports which of the shapes below occur in it, which for most
texts is none. Each value that has such a shape is then judged, because coding prompts are full of placeholders and
example keys.

The text may be plain, JSON, or JSON inside JSON. The patterns accept the escaped spelling of a character at any depth,
so nothing has to be parsed, and masking a value leaves the JSON around it valid.
"""

import base64
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import re2

MASK = "[secret]"


def holds_secret(text: str) -> bool:
    """Return whether the text holds a credential. The text may be plain, JSON, or JSON inside JSON."""
    return next(_secret_spans(text.encode(errors="surrogatepass")), None) is not None


def masked(text: str) -> str:
    """Return the text with `[secret]` in place of each credential that `holds_secret` finds."""
    data = text.encode(errors="surrogatepass")
    pieces: list[bytes] = []
    done = 0
    for start, end in sorted(_secret_spans(data)):
        if start >= done:  # Two shapes can find the same credential, as in "Bearer sk-...".
            pieces += data[done:start], MASK.encode()
        done = max(done, end)
    return b"".join([*pieces, data[done:]]).decode(errors="surrogatepass")


# Step 2: whether a value is real.

_PLACEHOLDER = re.compile(
    r"(?i:example|placeholder|redacted|change_?me|x{5}|1234567|abcdefg|deadbeef)"
    r"|(?:\b|_)(?:your|YOUR|dummy|DUMMY|fake|FAKE)|\*{3}|\.{3}"
    r"|^(?:123e4567-e89b|550e8400-e29b)"  # The two UUIDs that tutorials use.
)
_TEMPLATE = re.compile(r"\$\{\w|\{\{|\{[\w.]*\}|%\(\w+\)s|^(?:\$[A-Za-z_]+\d*|\$\(.*|\{.*\}|<.*>|\[.*\]|%\w+%)$")
_PASSWORD_HASH = re.compile(r"\$(?:\d[a-z]?|argon2\w*|apr1|scrypt)\$|pbkdf2")
_STOCK_PASSWORD = re.compile(r"(?i)p[a@4][s$5]{2}|pwd|s[e3]cr[e3]t|secure|strong|admin|test|demo|qwerty|letmein|123")
_CODE = re.compile(r"[*&$@(\[{!]*[A-Za-z_][\w$]*(?:(?:\.|->|::)[A-Za-z_][\w$]*)*(?P<rest>[(\[].*)?")
_LOWER_CASE_NAME = re.compile(r"[a-z]+\d?(?:[-_./][a-z]+\d?)+")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_WORD = re.compile(r"(?i)(?=.*[aeiouy])(?=.*[g-z])(?!.*[^aeiouy]{4})[a-z]{3,}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Endings of names such as nextPageToken, whose values are random but give access to nothing.
_HARMLESS_NAME = re.compile(
    r"(?i)(?:page|next|continuation|pagination|sync|cursor|change|client|request|idempotency|cancel|csrf|xsrf"
    r"|csrfmiddleware|publickey)[_-]?token$"
)
# Function-calling datasets are full of this tool. The "password" that it returns belongs to no account.
_PASSWORD_GENERATOR = re.compile(rb'"generate_(?:random_|secure_)?password\\*"')
_JUDGED_LENGTH = 256  # The first characters of a long value are enough to tell whether it is random.


def _is_made_up(value: str) -> bool:
    """Return whether a value is a placeholder, or mostly repeats or counts, as in "0000", "abc123" and "a1b2c3"."""
    codes = value[:_JUDGED_LENGTH].lower().encode()
    predictable = sum(
        codes[at] - codes[at - 1] in (0, 1) or (at > 1 and codes[at] - codes[at - 2] == 1)
        for at in range(1, len(codes))
    )
    return predictable > 0.55 * len(codes) or bool(_PLACEHOLDER.search(value, 0, _JUDGED_LENGTH))


def _is_words(value: str, share: float = 0.75) -> bool:
    """Return whether words make up that share of the letters, as in "my-project-key-2024" and "getAccessToken2"."""
    pieces = _PIECE.findall(value[:_JUDGED_LENGTH])
    in_words = sum(len(piece) for piece in pieces if len(piece) <= 16 and _WORD.match(piece))
    letters = sum(len(piece) for piece in pieces if piece.isalpha())
    return in_words >= share * letters and in_words >= 0.6 * sum(map(len, pieces))


def _has_letter_and_digit(value: str) -> bool:
    return any(map(str.isalpha, value)) and any(map(str.isdigit, value))


def _is_vendor_key(prefix: str, value: str) -> bool:
    """Return whether what follows a vendor's prefix looks random."""
    if prefix.startswith("sk-") and not re.search(r"\w{16}", value):
        return False  # Style sheets, locales and SSH algorithms have names that start with "sk-" too.
    # The prefix is strong evidence, and a random value can be pronounceable by chance, so more words are needed.
    return not _is_made_up(value) and (len(value) < 20 or not _is_words(value, share=0.9))


def _is_key(name: str, value: str) -> bool:
    """Return whether the value of a name such as api_key looks random."""
    if _HARMLESS_NAME.search(name[-32:]):
        return False
    if name.lower() == "token" and (_UUID.fullmatch(value) or value.startswith("0x")):
        return False  # The value is an id, or the address of a cryptocurrency token.
    if value.startswith("eyJ") and '"alg"' in _decoded(value.partition(".")[0]):
        return _is_jwt(name, value)
    mixed = _has_letter_and_digit(value) or (value.isalpha() and not value.islower() and not value.isupper())
    return mixed and not _is_made_up(value) and not _is_words(value)


def _is_password(_name: str, value: str) -> bool:
    """Return whether a password is one that a person or a generator chose, and not one from a tutorial."""
    if len(value) < 8 or _is_made_up(value) or _TEMPLATE.search(value[:_JUDGED_LENGTH]) or _PASSWORD_HASH.match(value):
        return False
    if len(value) < 32 and _STOCK_PASSWORD.search(value):
        return False
    if _LOWER_CASE_NAME.fullmatch(value) or (_is_words(value) and re.search(r"[-_./]", value)):
        return False  # The value is a name or a path.
    return _has_letter_and_digit(value) or (len(value) >= 12 and not _is_words(value) and not value.isdigit())


def _is_unquoted_password(name: str, value: str) -> bool:
    """Return whether an unquoted value is a password, and not code such as `form.field2` or `sha256(text)`."""
    code = _CODE.fullmatch(value)
    if code and (code["rest"] or "." in value or (value[0].islower() and _is_words(value))):
        return False
    return _has_letter_and_digit(value) and _is_password(name, value)


def _decoded(value: str) -> str:
    """Return the text that a base64 value spells, in either alphabet and with or without padding."""
    digits = re.sub(r"[^A-Za-z0-9+/_-]", "", value)
    return base64.urlsafe_b64decode(digits[: len(digits) - (len(digits) % 4 == 1)] + "==").decode(errors="replace")


def _is_basic_auth(scheme: str, value: str) -> bool:
    """Return whether a base64 value spells "user:password" with a real password."""
    login = _decoded(value)
    user, colon, password = login.partition(":")
    if not (colon and login.isascii() and login.isprintable()):
        return False
    return _is_password(scheme, password) or (len(user) >= 20 and _is_key(scheme, user))  # A key can be the user.


def _is_jwt(_prefix: str, value: str) -> bool:
    """Return whether a JSON web token has a whole signature, and other claims than the example on jwt.io."""
    parts = value.split(".")
    if len(parts) < 3 or len(parts[-1]) < 20 or _is_made_up(parts[-1]) or _is_words(parts[-1]):
        return False
    return not re.search(r'"1234567890"|John Doe', _decoded(parts[1]))


def _is_private_key(_header: str, body: str) -> bool:
    """Return whether a private key has a body. Examples show only the first lines of a long key, which are public."""
    digits = "".join(body.split())
    return len(digits) >= (200 if digits.startswith("MII") else 64) and not _is_made_up(digits[-_JUDGED_LENGTH:])


# Step 1: the shapes. They are RE2 patterns, matched against UTF-8 bytes.


def _spelt(characters: str) -> str:
    """Return a pattern for any of the characters, as it is or as JSON encoders escape it (`\\/`, `\\u003d`)."""
    codes = "|".join(f"{ord(character):04x}" for character in characters)
    return rf"(?:\\*[{re.escape(characters)}]|\\+u(?i:{codes}))"


_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|([nrt])|(.))")
_START = r"(?:^|[^A-Za-z0-9]|\\[nrtbf]|\\u[0-9a-fA-F]{4}|%[0-9A-F]{2})"
_NAME_START = r"(?:\\[nrtbf]|\\u[0-9a-fA-F]{4})?"  # Keeps the letters of an escape out of the name that follows it.
_QUOTE = _spelt("\"'`")
_BLANK = r"(?:[ \t]|\\+t)"
_SPACE = r"(?:\s|\\+[nrt])"
_ALNUM = "[A-Za-z0-9]"
_BASE64 = rf"(?:{_ALNUM}|{_spelt('+/=')})"
_KEY = rf"(?:[\w~-]|{_spelt('+/=')})"
_DOTTED_KEY = rf"(?:{_KEY}|\.){{15,}}{_KEY}"
_IN_URL_PASSWORD = rf"(?:[\w!#$%()*.:;=?@^~{{}}-]|{_spelt('&+=')})"
_IN_BARE_PASSWORD = rf"(?:[\w!#$%(*.:?@^~\[{{-]|{_spelt('+/=')})"
_IN_PASSWORD = rf"(?:[\w!#$%()*,.:;?@^|~\[\]{{}}-]|{_spelt('&+/<=>')})"
# What stands between a name and its value: `=`, `": `, `"] = `, `: str = `, `:=`, `=>`, `:** ` or ` is `.
_ASSIGNED = (
    rf"(?:{_QUOTE}?\]?(?:\*\*)?{_BLANK}*(?:: ?(?i:str|string) ?)?(?::|:?{_spelt('=')}{_spelt('>')}?)(?:\*\*)?| is:? )"
    rf"{_BLANK}*"
)
_KEY_NAME = (
    r"[\w-]*(?i:(?:api|access|secret|private|auth|account|app|client|master|signing|encryption|subscription|license"
    r"|admin|service|openai)[ _-]?key|secret(?:_key_base)?|token|_auth|credentials?)"
)
_PASSWORD_NAME = r"[\w-]*(?i:password|passwd|passphrase|pwd|_pass|secret|secret_?key)"

# Each vendor's prefix, and the random part that follows it.
_VENDOR_KEYS = (
    (r"sk-(?:[a-z]{2,8}\d{0,2}-){0,3}", r"[\w-]{20,}"),  # OpenAI, Anthropic, OpenRouter, DeepSeek, Moonshot
    (r"[sr]k_(?:live_|test_)?|whsec_", _ALNUM + "{24,}"),  # Stripe, ElevenLabs
    (r"AKIA|ASIA", r"[A-Z0-9]{16}\b"),  # AWS
    (r"gh[pousr]_|hf_|api_org_|npm_|gsk_|r8_|xai-|pplx-", _ALNUM + "{30,}"),  # GitHub, Hugging Face, npm, model hosts
    (r"github_pat_|nvapi-|lsv2_(?:pt|sk)_|pcsk_|tvly-", r"[\w-]{30,}"),  # GitHub, NVIDIA, LangSmith, Pinecone, Tavily
    (r"gl(?:pat|ptt|rt|dt|oas|cbt)-", r"[\w-]{20,}(?:\.\w\w\.\w+)?"),  # GitLab
    (r"xox[abeprs]-|xapp-", r"\d[\w-]{20,}"),  # Slack
    (r"AIza|GOCSPX-|ya29\.(?:c\.)?", r"[\w-]{28,}"),  # Google
    (r"pypi-AgE", r"[\w-]{50,}"),  # PyPI
    (r"SG\.", r"[\w-]{22}\.[\w-]{43}"),  # SendGrid
    (r"do[opr]_v1_|shp(?:at|ca|pa|ss)_|dapi", r"[0-9a-f]{32,}"),  # DigitalOcean, Shopify, Databricks
    (r"dckr_pat_|hvs\.|lin_api_|ntn_|sbp_|sb_secret_", r"[\w-]{27,}"),  # Docker, Vault, Linear, Notion, Supabase
    (r"(?:bot)?\d{8,10}:AA", r"[\w-]{33}"),  # Telegram
    (r"AGE-SECRET-KEY-1", r"[A-Z0-9]{58}"),
)


@dataclass(frozen=True)
class _Shape:
    """One way in which a credential is written.

    The pattern's last two groups are a label, such as a name or a vendor's prefix, and the value. `is_real` judges
    the two. The pattern's first group is what is masked, if there are three groups; otherwise the value is masked.
    """

    pattern: str
    is_real: Callable[[str, str], bool]


_SHAPES = (
    *(_Shape(rf"{_START}(({prefix})({body}))", _is_vendor_key) for prefix, body in _VENDOR_KEYS),
    _Shape(rf"(hooks\.slack\.com\\*/services\\*/T\w+\\*/B\w+\\*/)({_ALNUM}{{20,}})", _is_vendor_key),
    _Shape(r"(discord(?:app)?\.com\\*/api\\*/webhooks\\*/\d+\\*/)([\w-]{60,})", _is_vendor_key),
    _Shape(rf"({_START})(eyJ[\w-]{{10,}}\.eyJ[\w-]{{10,}}\.[\w-]{{20,}})", _is_jwt),
    _Shape(
        rf"((-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
        rf"(?:{_SPACE}+(?:Proc-Type|DEK-Info|Version|Comment): [\w ,.()-]*)*)"
        rf"((?:{_SPACE}|{_QUOTE}| \+)*{_BASE64}{{40,}}(?:(?:{_SPACE}|{_QUOTE}| \+)+{_BASE64}{{16,}})*)"
        rf"(?:(?:{_SPACE}|{_QUOTE}|{_BASE64})*-----END [A-Z0-9 ]*-----)?)",
        _is_private_key,
    ),
    _Shape(rf"((?i:bearer|authorization{_QUOTE}?: ?{_QUOTE}?token)){_BLANK}+({_DOTTED_KEY})", _is_key),
    _Shape(rf"((?i:basic){_BLANK}+|auth{_ASSIGNED}{_QUOTE}?)({_BASE64}{{12,}})", _is_basic_auth),
    _Shape(rf"(:\\*/\\*/[\w.%+@-]*):({_IN_URL_PASSWORD}{{8,}})@[\w\[]", _is_password),
    _Shape(rf"( (?:-u|--user) {_QUOTE}?[\w.@-]+):({_IN_PASSWORD}{{8,}})", _is_password),
    _Shape(rf"{_NAME_START}({_KEY_NAME}){_ASSIGNED}(?:b?{_QUOTE})?({_DOTTED_KEY})", _is_key),
    _Shape(rf"{_NAME_START}({_PASSWORD_NAME}){_ASSIGNED}b?{_QUOTE}({_IN_PASSWORD}{{8,}}){_QUOTE}", _is_password),
    _Shape(rf"{_NAME_START}({_PASSWORD_NAME}){_ASSIGNED}({_IN_BARE_PASSWORD}{{8,}})", _is_unquoted_password),
    # After "=", an ampersand starts a URL's next parameter. After a colon, it is part of the password.
    _Shape(rf"{_NAME_START}({_PASSWORD_NAME}): ((?:{_IN_BARE_PASSWORD}|{_spelt('&')}){{8,}})", _is_unquoted_password),
)


@cache
def _compiled() -> tuple[re2.Set, list["re2._Regexp"]]:
    """Return the one-pass search for all shapes, and each shape's own pattern. Compiling waits for the first use."""
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    search = re2.Set.SearchSet(options)
    for shape in _SHAPES:
        search.Add(shape.pattern.encode())
    search.Compile()
    return search, [re2.compile(shape.pattern.encode(), options) for shape in _SHAPES]


def _unescaped(data: bytes) -> str:
    """Return the characters that a matched piece of text spells, with a space for each escaped line break."""
    return _ESCAPE.sub(
        lambda escape: chr(int(escape[1], 16)) if escape[1] else escape[3] or " ", data.decode("latin-1")
    )


def _secret_spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each credential. The spans come in no order and may overlap."""
    search, patterns = _compiled()
    found = search.Match(data)
    if not found:
        return
    has_generator = cache(lambda: bool(_PASSWORD_GENERATOR.search(data)))
    for index in found:
        for match in patterns[index].finditer(data):
            *whole, label, value = match.groups()
            if label.lower() == b"password" and has_generator():
                continue
            if _SHAPES[index].is_real(_unescaped(label), _unescaped(value)):
                yield match.span(1 if whole else 2)
