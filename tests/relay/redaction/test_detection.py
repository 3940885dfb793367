"""What is taken for a secret. tests/relay/redaction/test_redaction.py covers how it is replaced."""

import json
import random
import re
import string
import tracemalloc
from itertools import product
from urllib.parse import quote, quote_plus, unquote_plus

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from mcp_audit.base.settings import load
from mcp_audit.features.replay.overrides import Overrides
from mcp_audit.protocol.jsontext import is_json, unescape
from mcp_audit.relay.journal.recorder import Recorder
from mcp_audit.relay.redaction import members
from mcp_audit.relay.redaction.known import known_secrets
from mcp_audit.relay.redaction.redactor import MARKER, Redactor, normalise
from tests.relay.redaction import corpus


def made_up(length, seed=1):
    return "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=length))


def prefixed(text, prefix):
    return "".join(prefix.format(number) + line for number, line in enumerate(text.splitlines(True), 9))


KEY = made_up(32)
FORMS = {
    "plain": lambda text: text,
    "in a string": lambda text: json.dumps({"text": text}),
    "escaped twice, with CRLF": lambda text: json.dumps({"a": json.dumps({"b": text.replace("\n", "\r\n")})}),
    "as Go writes it": lambda text: re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps([text])),
    "as PHP writes it": lambda text: json.dumps([text]).replace("/", "\\/"),
    "in a URL": lambda text: json.dumps({"url": "https://app.example/run?q=" + quote(text, safe="")}),
    "numbered": lambda text: json.dumps({"text": prefixed(text, "{:6}\t")}),
    "numbered with arrows": lambda text: json.dumps({"text": prefixed(text, "{:6}→")}),
    "in a diff": lambda text: json.dumps({"text": prefixed(text, "+")}),
    "from grep": lambda text: json.dumps({"text": prefixed(text, "src/a.cfg:{}:")}),
}


@pytest.fixture
def redactor(settings):
    return Redactor(settings)


def shown(redactor, text):
    return MARKER.sub("#", redactor.text(text))


def marker(redactor, secret):
    return f"[redacted:{redactor.fingerprint(normalise(secret.encode()))}]"


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_secrets_of_the_corpus_are_hidden_whole(redactor, form):
    for text, secrets in corpus.samples("tuned"):
        redacted = redactor.text(form(text))
        assert all(corpus.is_hidden(secret, redacted) for secret in secrets), redacted
        assert is_json(redacted.encode()) or not is_json(form(text).encode()), redacted
        assert redactor.text(redacted) == redacted


def test_the_secrets_of_the_corpus_are_hidden_in_a_form_with_plus_for_space(redactor):
    for text, secrets in corpus.samples("tuned"):
        redacted = unquote_plus(redactor.text("q=" + quote_plus(text)))
        assert all(corpus.is_hidden(secret, redacted) for secret in secrets), redacted


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_harmless_part_of_the_corpus_stays(redactor, form):
    for text, _ in corpus.samples("harmless"):
        assert redactor.text(form(text)) == form(text)


@pytest.mark.parametrize(
    "text",
    [
        "old key @@ here",
        "token: @@.",
        "(token=@@)",
        '{"Authorization":"Bearer @@"}',
        "Send Bearer @@.",
        "password: '@@' # old",
        "secret: |\r\n  @@\r\nnext: 1",
        "token: \x1b[1m@@\x1b[0m",
        "?a=b%3Faccess_token%3D@@%26c",
        "Server=a;Password=@@;Port=1",
        "postgres://u:@@@db/a?user=b@c",
        "sshpass -p @@ ssh -p 22 host",
        "name,password\nbob,@@\n",
        "set-cookie: sid=@@; Path=/; HttpOnly",
        '{"credentials":{"token":"@@","expired":false}}',
        '<Map apiKey={"@@"} />',
    ],
)
def test_one_secret_has_one_marker_and_its_surroundings_stay(redactor, text):
    for secret in (KEY, "ghp_" + KEY):
        assert redactor.text(text.replace("@@", secret, 1)) == text.replace("@@", marker(redactor, secret), 1)


@pytest.mark.parametrize(
    "text",
    ['password="<secret>"', "password: <p4ss word>", "amqp://app:<12/ab>@host", 'api_key = "<canary-secret-1>"'],
)
def test_a_weak_secret_is_still_a_secret(redactor, text):
    assert shown(redactor, re.sub("[<>]", "", text)) == re.sub("<.*>", "#", text)


@pytest.mark.parametrize(
    "text",
    [
        "DB_PASSWORD=@@",
        'DB_PASSWORD="@@"',
        "password: '@@'",
        '{"password":"@@"}',
        "[db]\npassword = @@\nhost = a",
        "db.password=@@",
        "mysql -u a -p'@@' db",
        "CREATE USER a WITH PASSWORD '@@';",
    ],
)
def test_generated_passwords_are_hidden_whichever_symbols_they_hold(redactor, text):
    chance, characters = random.Random(1), string.ascii_letters + string.digits + "!@#$%^&*()-_=+[]{};:,.<>/?~|"
    for _ in range(200):
        password = "".join(chance.choices(characters, k=chance.choice([16, 24])))
        assert corpus.is_hidden(password, redactor.text(text.replace("@@", password))), password


def test_wordpress_salts_are_hidden_with_their_blanks(redactor):
    chance, characters = random.Random(1), string.ascii_letters + string.digits + "!@#$%^&*()-_ []{}<>~`+=,.;:/?|"
    for name in ("NONCE_SALT", "LOGGED_IN_KEY", "AUTH_KEY") * 30:
        salt = "".join(chance.choices(characters, k=64))
        assert shown(redactor, f"define( '{name}',   '{salt}' );") == f"define( '{name}',   '#' );", salt


def test_an_appid_is_a_secret_only_in_the_shape_of_a_key(redactor):
    assert shown(redactor, f"/w?appid=wx12345678&appid={KEY[:16].encode().hex()}") == "/w?appid=wx12345678&appid=#"


@pytest.mark.parametrize(
    "text",
    [
        "TOKEN=@@,other1234",
        "API_KEYS=other1234,@@",
        "DB_PASSWORD=@@;DB_HOST=other",
        "BASIC_AUTH=other:@@",
        "Cookie: a=1; s=@@; b=2",
        '{"credentials":{"a":"x","b":["@@"]}}',
        json.dumps({"SecretString": json.dumps({"username": "other", "password": "@@"})}),
        "kind: Secret\nstringData:\n  url: postgres://other:@@@db/a\n",
        "kind: Secret\nstringData:\n  app.env: |\n    A=other\n    DB_PASSWORD=@@\n",
    ],
)
def test_a_secret_within_a_larger_one_has_its_own_marker(redactor, text):
    for secret, form in product((KEY, "ghp_" + KEY), (FORMS["plain"], FORMS["in a string"])):
        redacted = redactor.text(form(text.replace("@@", secret, 1)))
        assert marker(redactor, secret) in redacted and "other" not in redacted
        assert redactor.text(redacted) == redacted


def test_replay_fills_a_value_that_holds_a_secret_by_its_first_marker(redactor):
    value = f"{KEY};HOST=db"
    overrides = Overrides({marker(redactor, value): value})
    assert overrides.text(redactor.text(f"PASSWORD={value}"), "A line") == f"PASSWORD={value}"
    assert not overrides.missing


def test_nested_secret_objects_are_read_once(redactor, monkeypatch):
    reads, leaves = [], members.leaves
    monkeypatch.setattr(members, "leaves", lambda *given: reads.append(given) or leaves(*given))
    assert shown(redactor, '{"secret":' * 50 + '"a"' + "}" * 50) == '{"secret":' * 50 + '"#"' + "}" * 50
    assert len(reads) == 1


def test_xml_escapes_are_no_part_of_a_secret(redactor):
    assert marker(redactor, "ab&x") in redactor.text("<password>ab&amp;x</password>")
    assert marker(redactor, "ab&amp;x") in redactor.text("<password><![CDATA[ab&amp;x]]></password>")


def test_colour_codes_and_url_escapes_within_a_secret_do_not_change_its_marker(redactor):
    assert redactor.text(f"token={KEY[:9]}\x1b[31m{KEY[9:]}") == f"token={marker(redactor, KEY)}"
    assert redactor.text(f"db://u:{KEY}%2F@h") == f"db://u:{marker(redactor, KEY + '/')}@h"
    assert marker(redactor, KEY) in redactor.head(b"200", [(b"Authorization", f"Token {KEY}".encode())]).decode()


@pytest.mark.parametrize(
    ("secret", "kind"),
    [
        (f"ghs_123456_eyJ{made_up(20)}.eyJ{made_up(40)}.{made_up(40)}", "github-token"),
        ("ya29.c." + made_up(60), "google-token"),
        ("1//0" + made_up(60), "google-token"),
        ("GOCSPX-" + made_up(28), "google-key"),
        ("ABSK" + made_up(110) + "==", "bedrock-key"),
        *((prefix + made_up(24), "gitlab-token") for prefix in ("glrt-", "gldt-", "gloas-")),
        ("xoxc-1-2-" + made_up(40), "slack-token"),
        ("sk-ant-api03-" + made_up(80), "anthropic-key"),
        ("123456789:AA" + made_up(33), "telegram-token"),
        (f"{made_up(14)}.atlasv1.{made_up(67)}", "terraform-token"),
        ("abc8Q~" + made_up(34), "azure-key"),
    ],
)
def test_a_providers_credential_is_hidden_and_named(redactor, secret, kind):
    redacted, kinds = redactor.redact(json.dumps([f"see\n{secret}."]).encode())
    assert json.loads(redacted) == [f"see\n{marker(redactor, secret)}."]
    assert kinds == ((redactor.fingerprint(secret.encode()), kind),)


def test_kinds_reach_the_journal_and_a_plain_call_has_none(settings):
    recorder = Recorder(settings)
    redactor = recorder.redactor
    body = recorder.body(f'{{"password":"a1","url":"https://hooks.slack.com/triggers/T1/2/{KEY}"}}'.encode())
    assert [kind for _, kind in body.secrets] == ["password", "slack-webhook"]
    assert recorder.body(b'{"a":1}').secrets == ()
    assert redactor.kinds(redactor.head(b"POST /", [(b"mcp-session-id", KEY.encode())])) == ()
    head = redactor.head(b"POST /", [(b"x-api-key", KEY.encode())])
    assert redactor.kinds(head) == ((redactor.fingerprint(KEY.encode()), "api-key"),)
    recorder.close()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_part_of_a_pem_key_that_has_an_end_is_hidden(redactor, form):
    formats = serialization.PrivateFormat
    for key, layout in [
        (rsa.generate_private_key(65537, 1024), formats.PKCS8),
        (ec.derive_private_key(3**150, ec.SECP256R1()), formats.TraditionalOpenSSL),
    ]:
        pem = key.private_bytes(serialization.Encoding.PEM, layout, serialization.NoEncryption()).decode()
        lines = pem.splitlines(True)
        quoted = "".join(f'"{line.strip()}\\n" +\n' for line in lines)
        for part in (pem, "".join(lines[2:]), "".join(lines[:-2]), pem.replace("\n", " "), quoted):
            redacted = redactor.text(form(f"before\n{part}\nafter"))
            assert all(line[20:40] not in redacted for line in lines[1:-1] if len(line) > 40), redacted
            assert "before" in redacted and "after" in redacted


@pytest.mark.parametrize(
    "command",
    [
        "mysql -uroot -p@@",
        "curl -u admin:@@ https://a.example",
        "server --key @@ --port 80",
        "proxy -H X-API-Key @@",
        "docker run -p 80:80 -e MYSQL_PASS=@@ image",
        "server --db-pass=@@",
        "server --env API_KEY @@",
        "server -u admin:@@ -t stdio",
        "server -k @@",
        "server --auth bob:@@",
        "server --header Authorization:@@",
        'server --config {"apiKey":"@@"}',
        "docker run -u 1000:1000 -t image postgres://a:@@@db",
        "server -p@@ -port -p8080",
    ],
)
def test_a_shims_arguments_are_hidden_and_known(redactor, settings, command):
    words = command.replace("@@", KEY).split()
    assert " ".join(redactor.command(words)) == command.replace("@@", marker(redactor, KEY))
    assert set(known_secrets(words, {}, settings)) == {KEY}


def test_a_shims_environment_is_judged_by_name_and_value(settings):
    secret = {"DB_PASS": "hunter2", "DIFY_KEY": KEY, "GH_PAT": made_up(30, 2), "API_TOKEN_PROD": "abc123"}
    harmless = {"PWD": "/home/a", "SORT_KEY": KEY[::-1], "TOKEN_TYPE": "bearer", "AUTH": "oauth2", "A_KEY": "user_name"}
    assert set(known_secrets([], secret | harmless, settings)) == set(secret.values())


@pytest.mark.parametrize(
    "variable", ["DATABASE_URL=postgres://a:@@@db", 'HEADERS={"Authorization":"Bearer @@"}', "BW_SESSION=@@"]
)
def test_a_secret_within_a_variable_is_known(settings, variable):
    name, _, value = variable.replace("@@", KEY).partition("=")
    ordinary = {"OTHER_URL": "postgres://postgres:postgres@db", "DESKTOP_SESSION": "ubuntu"}
    assert set(known_secrets([], {name: value} | ordinary, settings)) == {KEY}


def test_an_allowed_name_is_no_secret_but_a_shape_under_it_is():
    settings = load(redact_allow=["instrument_token"])
    text = json.dumps({"instrumentToken": KEY, "log": f"INSTRUMENT_TOKEN={KEY}"})
    assert Redactor(settings).text(text) == text
    assert shown(Redactor(settings), f"instrument_token=ghp_{KEY}") == "instrument_token=#"
    assert not list(known_secrets(["--instrument-token", KEY], {"INSTRUMENT_TOKEN": KEY}, settings))


def test_event_ids_lose_secrets_and_session_ids_and_stay_distinct(redactor):
    ids = [f"{KEY}_1", f"{KEY}_2", f"ghp_{KEY}:1", f"ghp_{KEY}:2", "sess-ab12cd_1"]
    stored = list(map(redactor.event_id, ids))
    assert len(set(stored)) == len(ids) and not re.search(f"{KEY}|ab12cd", "".join(stored))
    assert list(map(redactor.event_id, stored)) == stored
    assert [redactor.event_id(plain) for plain in ("17", "event-3")] == ["17", "event-3"]
    assert redactor.head(b"GET /", [(b"Last-Event-ID", ids[0].encode())]).decode().endswith(stored[0])


def test_omitted_arguments_go_from_each_of_several_lines():
    lines = '{"params":{"n":NaN,"arguments":{"a":1}}}\n{"params":{"arguments":[Infinity]}}'
    expected = '{"params":{"n":NaN,"arguments":"#"}}\n{"params":{"arguments":"#"}}'
    assert shown(Redactor(load(omit_arguments=True)), lines) == expected


def test_long_strings_are_decoded_and_redacted_wherever_their_pieces_are_cut(redactor):
    chance = random.Random(1)
    for _ in range(30):
        filler = "".join(chance.choices(["\\", '"', "\n", "é", "😀", "a", " ", "\\u", "\x1b[0m"], k=6000))
        text = f"{filler}\nTOKEN={KEY}\n" * 2
        assert unescape(json.dumps(text)[1:-1].encode()).decode() == text
        assert json.loads(redactor.text(json.dumps([text]))) == [text.replace(KEY, marker(redactor, KEY))]


@pytest.mark.parametrize("unit", [b'\\"', b"\\/", b"\\u001b[0m", b"token%3D"])
def test_a_million_escapes_need_little_memory(redactor, unit):
    data = b'{"a":"%b password=%b"}' % (unit * (2**21 // len(unit)), KEY.encode())
    tracemalloc.start()
    redacted = redactor.payload(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert KEY.encode() not in redacted and peak < 8 * len(data)


def test_any_mix_of_the_corpus_is_redacted_to_valid_json(redactor):
    chance = random.Random(1)
    pieces = [piece for text, _ in corpus.samples("tuned") for piece in re.split(r"(\W)", text) if piece]
    for _ in range(3000):
        starts = [chance.randrange(len(pieces)) for _ in range(4)]
        text = "".join("".join(pieces[start : start + chance.randrange(14)]) for start in starts)
        redactor.text(text)
        assert json.loads(redactor.text(json.dumps({"a": [text, {text[:20]: text}]})))
