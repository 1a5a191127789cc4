"""Which texts count as holding a credential. Every key here is made up at run time, from a seeded generator."""

import base64
import json
import random
import string
import textwrap
import uuid

import pytest

from pipeline.rules.redaction import without_credentials
from pipeline.rules.secrets import holds_secret, masked

ALNUM = string.ascii_letters + string.digits
URL_SAFE = ALNUM + "-_"
HEX = "0123456789abcdef"


def b64(text, encode=base64.b64encode):
    return encode(text.encode()).decode()


def jwt(claims, signature):
    parts = (json.dumps(part, separators=(",", ":")) for part in ({"alg": "HS256", "typ": "JWT"}, claims))
    return ".".join([*(b64(part, base64.urlsafe_b64encode).rstrip("=") for part in parts), signature])


def pem(kind, body):
    return f"-----BEGIN {kind} KEY-----\n{body}\n-----END {kind} KEY-----"


def credentials(seed):
    """Return, for each kind of credential, a text with `{}` where the credential stands, and the credential."""
    rng = random.Random(seed)

    def noise(length, alphabet=ALNUM):
        return "".join(rng.choices(alphabet, k=length))

    def password(symbols=""):
        return noise(7) + symbols + noise(1, string.digits) + noise(6)

    def body(size):
        return "\n".join(textwrap.wrap(base64.b64encode(rng.randbytes(size)).decode(), 64))

    alone = {
        "OpenAI": "sk-" + noise(48),
        "OpenAI project": "sk-proj-" + noise(156, URL_SAFE),
        "Anthropic": "sk-ant-api03-" + noise(93, URL_SAFE) + "AA",
        "DeepSeek": "sk-" + noise(32, HEX),
        "AWS": "AKIA" + noise(16, string.ascii_uppercase + "234567"),
        "GitHub": "ghp_" + noise(36),
        "GitHub fine-grained": "github_pat_" + noise(22) + "_" + noise(59),
        "GitLab": "glpat-" + noise(20, URL_SAFE),
        "Hugging Face": "hf_" + noise(34, string.ascii_letters),
        "Slack": f"xoxb-{noise(12, string.digits)}-{noise(13, string.digits)}-{noise(24)}",
        "Google": "AIza" + noise(35, URL_SAFE),
        "Stripe": "sk_live_" + noise(24),
        "npm": "npm_" + noise(36),
        "PyPI": "pypi-AgE" + noise(150, URL_SAFE),
        "SendGrid": f"SG.{noise(22)}.{noise(43)}",
        "Databricks": "dapi" + noise(32, HEX),
        "Docker": "dckr_pat_" + noise(27),
        "Telegram": noise(10, string.digits) + ":AA" + noise(33),
        "JWT": jwt({"sub": noise(8)}, noise(43, URL_SAFE)),
        "RSA key": pem("RSA PRIVATE", body(600)),
        "short key": pem("PRIVATE", body(48)),
        "encrypted key": pem(
            "RSA PRIVATE", f"Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,{noise(32)}\n\n{body(300)}"
        ),
    }
    return {kind: ("Why does {} not work?", key) for kind, key in alone.items()} | {
        "cut-off key": ("{}\nand so on", pem("PRIVATE", body(480)).rpartition("\n")[0]),
        "Slack webhook": (f"https://hooks.slack.com/services/T{noise(8)}/B{noise(8)}/{{}}", noise(24)),
        "Bearer": ("curl -H 'Authorization: Bearer {}' localhost", noise(40)),
        "Basic": ("Authorization: Basic {}", b64("ann:" + password())),
        "curl": ("curl -u ann:{} localhost", password()),
        "database URL": ("postgres://app:{}@db.internal:5432/shop", password("%40")),
        "URL with no user": ("redis://:{}@cache.internal", password()),
        "connection string": ("Server=db;User Id=sa;Password={};Encrypt=true", password("!")),
        "AWS secret": ("aws_secret_access_key = {}", noise(19) + "/+" + noise(19)),
        "Azure": ("AccountName=shop;AccountKey={};", noise(86) + "=="),
        "Python": ('client = Client(api_key="{}")', noise(32, HEX)),
        "typed": ("API_KEY: str = '{}'", noise(32)),
        "subscript": ('os.environ["SERVICE_TOKEN"] = "{}"', noise(32)),
        "UUID as a key": ("HEROKU_API_KEY={}", str(uuid.UUID(bytes=rng.randbytes(16)))),
        "query": ("GET /v1?access_token={}&page=2", noise(32)),
        "prose": ("My API key is {}.", noise(32)),
        "JSON password": ('{"user": "ann", "password": "{}"}', password("&<$")),
        "YAML password": ("db:\n  password: {}\n  port: 5432", password("&")),
        "chosen password": ("DB_PASSWORD={}", f"Marmalade{rng.randrange(1950, 2000)}!"),
    }


def spellings(text):
    """Yield the text as it is, as different JSON encoders write it, and as a tool call's arguments."""
    yield text
    yield json.dumps(text, ensure_ascii=False)
    cautious = json.dumps(text).replace("/", "\\/")
    for character in "&<>='+":
        cautious = cautious.replace(character, f"\\u{ord(character):04x}")
    yield cautious
    yield json.dumps({"arguments": json.dumps({"text": text})})
    yield json.dumps({"arguments": cautious})


@pytest.mark.parametrize("kind", credentials(0))
@pytest.mark.parametrize(
    "before", ["Line one\n", *(pytest.param(text, marks=pytest.mark.slow) for text in ("", "密钥"))]
)
def test_a_credential_is_found_and_nothing_else_is_masked_in_every_spelling(kind, before):
    template, secret = credentials(0)[kind]
    texts = spellings(before + template.replace("{}", secret))
    for text, hidden in zip(texts, spellings(before + template.replace("{}", "[secret]")), strict=True):
        assert holds_secret(text)
        assert masked(text) == hidden
        assert not holds_secret(hidden)


def test_random_credentials_are_hardly_ever_taken_for_placeholders():
    texts = [template.replace("{}", secret) for seed in range(8) for template, secret in credentials(seed).values()]
    assert sum(not holds_secret(text) for text in texts) <= len(texts) // 300


NOISE = random.Random(1).randbytes(20).hex()
HARMLESS = [
    f"cache_key: {NOISE[:32]}",
    f"commit {NOISE}",
    f'{{"id": "{uuid.UUID(NOISE[:32])}", "token": "{uuid.UUID(NOISE[8:])}"}}',
    f'{{"nextPageToken": "{NOISE}", "token": "0x{NOISE}"}}',
    f"Reply:\ntoken: {uuid.UUID(NOISE[:32])}",
    f"#sk-{uuid.UUID(NOISE[:32])} div",
    "sk-ecdsa-sha2-nistp256-cert-v01@openssh.com",
    "a task-specific-fine-tuning-run-2024",
    "sk-" + "x" * 48,
    "sk-your-openai-api-key-goes-here",
    "ghp_" + "YourPersonalAccessTokenGoesHere12345",
    "AKIA" + "IOSFODNN7EXAMPLE",
    "aws_secret_access_key = " + "wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY",
    'api_key = "YOUR_API_KEY_GOES_HERE"',
    'api_key = "' + "1234567890abcdef" * 2 + '"',
    'api_key = "' + "".join(f"{letter}{at % 10}" for at, letter in enumerate(string.ascii_lowercase, 1)) + '"',
    "api_key = os.environ['OPENAI_API_KEY']",
    "access_token = response.oauth2_credentials.access_token",
    "Authorization: Bearer ${TOKEN}",
    "Authorization: Bearer " + jwt({"sub": "1234567890", "name": "John Doe"}, NOISE),
    "token = " + jwt({}, "").partition(".")[0] + "...",
    "Authorization: Basic " + b64("username:password"),
    "Basic internationalization",
    *(f"postgres://user:{word}@localhost/db" for word in ("password", "${DB_PASSWORD}", "{password}", "P%40ssw0rd123")),
    "http://localhost:8080/users/ann@example.org",
    *(f'password = "{word}"' for word in ("password123", "<put it here>", "$DB_PW_2", "********", "db-login-v2")),
    *(f"password = {code}" for code in ("form.field2", "sha256(text)", "row['field2']", "newValue2")),
    f'password = "$2b$12${NOISE}"',
    "PWD=/home/ann/project2",
    pem("RSA PRIVATE", "..."),
    pem("PRIVATE", "MII" + NOISE + "..."),
    pem("PUBLIC", NOISE * 5),
]


@pytest.mark.parametrize("harmless", HARMLESS, ids=range(len(HARMLESS)))
def test_placeholders_ids_and_code_are_not_secrets(harmless):
    for text in spellings(harmless):
        assert not holds_secret(text)
        assert masked(text) == text


def test_a_password_generators_result_is_no_secret_but_other_passwords_beside_it_are():
    _, password = credentials(0)["JSON password"]
    tool = json.dumps({"name": "generate_password"})
    assert not any(map(holds_secret, spellings(tool + json.dumps({"password": password}))))
    assert all(map(holds_secret, spellings(tool + json.dumps({"db_password": password}))))


def test_every_credential_in_a_text_is_masked_once():
    pairs = credentials(2).values()
    text = "\n".join(template.replace("{}", secret) for template, secret in pairs)
    assert masked(text) == "\n".join(template.replace("{}", "[secret]") for template, _ in pairs)
    _, key = credentials(2)["OpenAI"]
    assert masked(f"\udcff Bearer {key},{key} api_key={key}") == "\udcff Bearer [secret],[secret] api_key=[secret]"


def test_no_text_raises_and_the_two_functions_agree():
    rng = random.Random(3)
    texts = [spelt for pair in credentials(3).values() for spelt in spellings(pair[0].replace("{}", pair[1]))]
    for _ in range(500):
        first, second = rng.choices(texts, k=2)
        text = first[: rng.randrange(len(first))] + rng.choice("\\.=~é\0") + second[rng.randrange(len(second)) :]
        assert holds_secret(text) == (masked(text) != text)


def test_a_credential_is_taken_out_of_the_settings_at_any_depth():
    settings = {"headers": [[{"x-token": "hunter2", "n": 1}]], "stop": ["a"], "api_key": ["k"]}
    assert without_credentials(settings) == {"headers": [[{"n": 1}]], "stop": ["a"]}
