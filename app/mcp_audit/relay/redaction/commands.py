"""Secrets among the arguments of a command, whether it is a list of words or a line of text."""

import re
from collections.abc import Iterator, Sequence
from typing import Final

from mcp_audit.relay.redaction import values
from mcp_audit.relay.redaction.lines import BREAK
from mcp_audit.relay.redaction.names import PASSWORD, Name, Names
from mcp_audit.relay.redaction.spans import BLANK, QUOTE, WORD_START, Span, linear, regex, span_of

_NEXT = rb"(?: |=)?(.+)"
# A program, then its arguments that hold a password. They are matched against a word, a space and the next word.
_PROGRAMS: Final = {
    rb"mysql[a-z]*|mariadb[a-z-]*|7z[az]?|rar|unrar": rb"-p(?! )(.+)",
    rb"curl": rb"(?:-[a-zA-Z]*[uU]|--user|--proxy-user)[ =]?(?:[^:]*:(.+)|(.{16,}):)|(?:-b|--cookie) (.+=.+)",
    rb"https?|xh": rb"(?:-a|--auth)[ =][^:]*:(.+)",
    rb"sshpass|mongo(?:sh|dump|restore|export|import)?|cqlsh|cypher-shell|useradd|usermod|login": rb"-p" + _NEXT,
    rb"redis-cli|valkey-cli": rb"-a (.+)",
    rb"sqlcmd|bcp|isql|osql|zip|unzip|ipmitool|mosquitto_[ps]ub": rb"-P" + _NEXT,
    rb"ldap[a-z]+|add-generic-password": rb"-w" + _NEXT,
    rb"smbclient|rpcclient": rb"(?:-U|--user)[ =]?[^%]*%(.+)",
    rb"lftp": rb"-u [^,]*,(.+)",
    rb"ssh-keygen": rb"-[NP] (.+)",
    rb"openssl": rb"-k (.+)|-pass(?:in|out|word)? pass:(.+)",
    rb"sqlplus|expdp|impdp|rman": rb"\w+/([^@]+)(?:@.*)?",
    rb"htpasswd": rb"-[a-zA-Z]*b[a-zA-Z]*",
    rb"rabbitmqctl": rb"add_user|change_password",
}
_TAKE_THE_LAST: Final = (b"htpasswd", b"rabbitmqctl")
_PROGRAM = b"(?:%b)" % b"|".join(_PROGRAMS)
HINT: Final = rb"%b%b(?:\.exe)?(?:%b+(?:[^\s\"\\]+%b+)?(?:-|\w+/\S|add_user|change_password)|%b,%b)" % (
    *(WORD_START, _PROGRAM, BLANK, BLANK, QUOTE, rb"(?:[\s\\\"':\[0-9]|\\[nrt]|args)+-"),
) + rb"|%bcurl%b" % (WORD_START, BLANK)
# Written out so, HTTPie's name does not stop the prefilter at every URL.
PREFILTER: Final = [HINT.replace(b"https?|", b""), rb"https?[ \t\\]", rb"https?[\"'`],", rb"https?\.exe"]

_NAME_FLAGS: Final = (b"-H", b"--header", b"--headers", b"-e", b"--env", b"--set")
"""A name may follow these, and then its value."""
_WORD: Final = regex(
    rb"""(?:[ \t]|\\\r?\n(?:[ \d]*[\t:|]|\+)?)*+((?:[^\s"'|;&\\`]++|"[^"\n]*"|'[^'\n]*'|\\\S|[;&|](?=\w))++)"""
)
_ITEM: Final = regex(rb"""(?:,%b(?:"args": *\[%b)?)?("[^"\n\\]*"|'[^'\n]*')""" % (BREAK, BREAK))
_WORDS_OF_PROSE: Final = b"is has was will can and or to for in with the option flag".split()
_LONGEST: Final = 4096
_USER_FLAGS: Final = (b"-u", b"--user", b"--auth", b"--basic-auth", b"--credentials")
_SHORT_FLAGS: Final = (b"-k", b"-t", b"-p", b"-P", b"-s", b"-a")
"""Programs give these many meanings, so their value must look like a key."""
_KEY: Final = regex(rb"[\w+=-]{16,512}")

Found = tuple[int, int, int, str]
"""The index of a word, where the secret starts and ends in it, and its kind."""


def in_words(words: Sequence[bytes], names: Names) -> Iterator[Found]:
    """Secrets that a flag or a program indicates. The caller must still search each word by itself."""
    yield from _by_program(words)
    for index in range(1, len(words)):
        before, word = words[index - 1], words[index]
        takes_a_name = index > 1 and words[index - 2] in _NAME_FLAGS and b":" not in before[:-1]
        is_name = (before.startswith(b"-") or takes_a_name) and b"=" not in before
        user, colon, password = word.partition(b":")
        if before in _USER_FLAGS and colon and user != password and values.is_likely_secret(password, PASSWORD):
            yield index, len(user) + 1, len(word), "password"
        elif is_name and not word.startswith(b"--") and (name := flag_name(before, names)):
            yield from _value_from(index, word, 0, name)
        elif before in _SHORT_FLAGS and _KEY.fullmatch(word) and values.looks_secret(word, "token"):
            yield index, 0, len(word), "secret"
        if (
            word.startswith(b"-p")
            and word[2:].isalnum()
            and values.looks_secret(word[2 : values.MAX_EXAMINED], "token")
        ):
            yield index, 2, len(word), "password"
        flag, equals, _ = word.partition(b"=")
        if equals and re.fullmatch(rb"[\w.-]+", flag) and (name := flag_name(flag, names)):
            yield from _value_from(index, word, len(flag) + 1, name)


def _value_from(index: int, word: bytes, start: int, name: Name) -> Iterator[Found]:
    value = values.without_scheme(word[start:])
    if values.is_secret_data(value, name):
        yield index, len(word) - len(value), len(word), name.kind


def flag_name(flag: bytes, names: Names) -> Name | None:
    if flag.startswith((b"--no-", b"--ask-", b"--use-", b"--with-", b"--show-")):
        return None
    name = names.classify(flag)
    return Name(name.kind, name.strong or name.kind == "password") if name else None


def _by_program(words: Sequence[bytes]) -> Iterator[Found]:
    arguments, program = None, b""
    for index, word in enumerate(words):
        base = word[-32:].replace(b"\\", b"/").rpartition(b"/")[2].removesuffix(b".exe")
        if not arguments or not (found := _match(arguments, words, index)):
            if re.fullmatch(_PROGRAM, base) and not (arguments and words[index - 1].startswith(b"-")):
                program = base
                arguments = next(each for programs, each in _PROGRAMS.items() if re.fullmatch(programs, base))
            elif base in (b"ssh", b"scp", b"rsync", b"sftp"):  # What sshpass runs has a -p of its own.
                arguments = None
            continue
        if program in _TAKE_THE_LAST:
            index, start, end = len(words) - 1, 0, len(words[-1])
        else:
            start, end = found.span(found.lastindex or 0)
            if start > len(word):
                index, start, end = index + 1, start - len(word) - 1, end - len(word) - 1
        value = words[index][start:end]
        is_flag_or_prose = start == 0 and (value.startswith(b"-") or value in _WORDS_OF_PROSE)
        if not is_flag_or_prose and values.is_secret_data(value, PASSWORD):
            yield index, start, end, "password"


def _match(arguments: bytes, words: Sequence[bytes], index: int) -> re.Match[bytes] | None:
    word = words[index]
    if found := re.fullmatch(arguments, word):
        return found
    is_flag = word.startswith(b"-") and index + 1 < len(words)
    found = re.fullmatch(arguments, b"%b %b" % (word, words[index + 1])) if is_flag else None
    return found if found and found.start(found.lastindex or 0) > len(word) else None


def find(text: bytes) -> Iterator[Span]:
    """In lines of text that name one of the programs."""
    position = 0
    while hit := linear(rb"\b%b(?:\.exe)?(?:[ \t]|[\"'],)" % _PROGRAM).search(text, position):
        in_list = hit[0].endswith(b",")
        position = max(0, hit.start() - 1) if in_list else hit.start()  # An item starts at its quote.
        limit = hit.start() + _LONGEST
        places = []
        while word := (_ITEM if in_list else _WORD).match(text, position, limit):
            places.append(word.span(1))
            position = word.end()
        quoted = [text[start:end] for start, end in places]
        for index, start, end, kind in _by_program([re.sub(rb"[\"']", b"", word) for word in quoted]):
            offsets = [offset for offset, byte in enumerate(quoted[index], places[index][0]) if byte not in b"\"'"]
            yield span_of(text, offsets[start], offsets[end - 1] + 1, kind)
        position = max(position, hit.end())
