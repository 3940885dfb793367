"""The hint for secret names: from within a name to the syntax that may bind a value, at any depth of JSON escapes.

It must match wherever `syntax` or `members` could find a secret. Other matches cost only time. Avoid parts that can
start at any byte and counted repetitions: they multiply the scanner's states, which slows every scan.
"""

import re
from collections.abc import Collection, Iterable

from mcp_audit.relay.redaction.names import ENDINGS, IN_VARIABLES, JOINED_PASSWORD, QUALIFIERS, SHORT, words
from mcp_audit.relay.redaction.spans import BLANK, QUOTE

_QUALIFIED = rb"(?i:[-_.0-9]|%b)*" % b"|".join(sorted(QUALIFIERS))
_WITH_A_TAIL = rb"(?:(?:KEY|TOKEN|SECRET|PAT|AUTH|PASS|PWD)[_-]|(?i:password)[A-Z_-])[\w-]+"
_ARROW = rb"\xe2\x86\x92|\\+u2192"  # It follows a line number.

_SIGN = rb"[:=>|]|[!?+]=|<[-/]|\\+u003[ceCE]|\[\w*\]%b*=" % BLANK
_NEXT_ITEM = rb", ?(?:\\*[\"']|<<|\\+u003[cC]|\w+ :?= )"
_OPERATOR = rb"[\]*?]*%b*(?:%b|%b|[({][a-z@]?%b)" % (BLANK, _SIGN, _NEXT_ITEM, QUOTE)
_VALUE_IN_PROSE = (
    rb"(?:(?:is|was|to):? |(?:(?:is|for|of) [\w @.'-]+|\([\w -]+\)) ?[:=] )?(?:%b|[^\s\\\"]*[0-9!@#$%%])" % QUOTE
)
_TYPE = rb"[\w()]+(?: :?=|=%b)|\{ get|As " % QUOTE
_VALUE_BELOW = rb"(?:[,\r\n]|\\+[rn])(?:[\s0-9+|:-]|\\+[rnt]|%b)*(?i:value)" % _ARROW
_BINDS = rb"(?:\]?%b|%b|%b+(?:%b|%b)|%b)" % (QUOTE, _OPERATOR, BLANK, _VALUE_IN_PROSE, _TYPE, _VALUE_BELOW)

_FLAG_OR_VARIABLE = (
    rb"(?:[-/][a-z]*(?i:password|passwd|pass|pwd|secret|token|key)|PASSWORD|SECRET|TOKEN|_KEY|_PASS)(?:\s|\\+[rnt])"
)
_LAST_WORD_OF_A_LINE = rb"(?i:password|passwd|pass|pw|masterauth)%b+\w+ *(?:[\r\n]|\\+[rn]|$)" % BLANK
_KEY_IN_CODE = rb"(?:Key|_key) (?::?=|\{ get)"
_AZURE_KEY = rb'key[12]\\*",(?:[\s0-9+:|./a-z-]|\\+[rn]|%b)*\\*"permissions' % _ARROW

# Weak names such as `key` are common in rows of data. They count only before something that may be random.
_WEAK = rb"(?:(?i:keys?|tokens)%b|(?i:token|secret|api_?key)[A-Z_.-][\w.-]*|_(?:%b))" % (
    _QUALIFIED,
    b"|".join(sorted(IN_VARIABLES)),
)
_PUNCTUATION = rb"[\s\"'`\\:=>,(\[\]|*]|\\[nrt]|\\u003[eE]"
_UP_TO_VALUE = rb"(?:%b)(?:%b|[&+-]|(?i:value|str|string)|[0-9]+(?:\t|\\+t|%b))*" % (_PUNCTUATION, _PUNCTUATION, _ARROW)
_RANDOM = rb"[^\s\"'\\]*(?:[0-9][A-Za-z]|[a-z][A-Z][a-z]?[A-Z]|[0-9]{8}-)"

_NAMES_IN_A_PART = 20
"""Hyperscan refuses a pattern with many more."""


def name_hint(added: Iterable[bytes]) -> bytes:
    """`added` are the plain names from `redact.keys`."""
    return b"|".join(_hints([b"|".join(_names(added))]))


def name_hint_in_parts(added: Iterable[bytes]) -> list[bytes]:
    names = _names(added)
    return _hints([b"|".join(names[at : at + _NAMES_IN_A_PART]) for at in range(0, len(names), _NAMES_IN_A_PART)])


def _names(added: Iterable[bytes]) -> list[bytes]:
    endings = [ending.replace(b"-", b"[-_. ]?") for ending in words(" ".join(ENDINGS.values())) - {b"token"}]
    in_any_case = (
        *sorted((*endings, *map(_spelt_any_way, added))),
        # Nearly every request holds a progressToken, and many a result a page's: they must not cost a closer look.
        b"(?:%b_?|__)token" % _not_after([b"progress", b"page", b"next", b"_"]),
        JOINED_PASSWORD.pattern,
        rb"(?:[^a-z]|^|\\[nrt])(?:%b)" % b"|".join(sorted(set(SHORT) - words("key keys tokens"))),
        b"-key|[a-z]pass",
    )
    return [*(b"(?i:%b)" % name for name in in_any_case), b"Pass|Pw|Pat|Auth|Salt|Creds|KEYS?|TOKENS"]


def _hints(groups_of_names: list[bytes]) -> list[bytes]:
    bound = [b"(?:%b)%b%b" % (names, _QUALIFIED, _BINDS) for names in groups_of_names]
    weak = _WEAK + _UP_TO_VALUE + _RANDOM
    return [*bound, _WITH_A_TAIL + _BINDS, _FLAG_OR_VARIABLE, _LAST_WORD_OF_A_LINE, _KEY_IN_CODE, _AZURE_KEY, weak]


def _spelt_any_way(name: bytes) -> bytes:
    return b"[-_. ]*".join(re.escape(name[index : index + 1]) for index in range(len(name)))


def _not_after(endings: Collection[bytes]) -> bytes:
    """RE2 cannot look behind. This pattern matches the end of any text that ends in none of `endings`."""
    lasts = sorted({word[-1:] for word in endings})
    rests = {last: [word[:-1] for word in endings if word.endswith(last)] for last in lasts}
    further = [_not_after(rest) + last for last, rest in rests.items() if all(rest)]
    return b"(?:%b)" % b"|".join((b"^|[^%b]" % b"".join(lasts), *further))
