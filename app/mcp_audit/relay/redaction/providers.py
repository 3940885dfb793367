"""Credentials that are known by their shape, wherever they stand."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Final

import re2

from mcp_audit.relay.redaction import values
from mcp_audit.relay.redaction.spans import WORD_START, Span, linear, options, span_of

_JWT = r"eyJ[\w-]{8,}\.[\w-]*(?:\.[\w-]+)+"

# The kind, then the shape. Where two shapes match, the first row names the kind.
PROVIDERS: Final = {
    "1password-token": r"ops_eyJ[\w+/=-]{40,}",
    "age-key": r"AGE-SECRET-KEY-1[0-9A-Z]{50,}",
    "airtable-token": r"pat[[:alnum:]]+\.[0-9a-f]{64}",
    "alibaba-key": r"LTAI[[:alnum:]]{12,20}\b",
    "anthropic-key": r"sk-ant-[\w-]{20,}",
    "apify-token": r"apify_api_[[:alnum:]]{30,}",
    "atlassian-token": r"AT[AC]TT3x[\w=-]{30,}|ATBB[[:alnum:]]{32}\b",
    "aws-key": r"A[KS]IA[A-Z0-9]{16}\b",
    "azure-key": r"[\w~.-]{3}[78]Q~[\w~.-]{30,33}[\w~-]",
    "bedrock-key": r"(?:ABSK|bedrock-api-key-)[[:alnum:]+/]{28,}=*",
    "brevo-key": r"xkeysib-[\w-]{40,}",
    "buildkite-token": r"bkua_[[:alnum:]]{40,}",
    "circleci-token": r"CCIPAT_\w{40,}",
    "cloudflare-token": r"cf(?:at|ut|k)_[[:alnum:]]{40,}",
    "contentful-token": r"CFPAT-[\w-]{40,}",
    "databricks-token": r"dapi[0-9a-f]{32}(?:-[0-9])?",
    "digitalocean-token": r"do[opr]_v1_[0-9a-f]{64}",
    "docker-token": r"dckr_[op]at_[\w-]{24,}",
    "doppler-token": r"dp\.(?:pt|st|ct|sa|scim|audit)\.(?:[\w-]+\.)?[[:alnum:]]{40,}",
    "dropbox-token": r"sl\.(?:u\.)?[\w-]{100,}",
    "dynatrace-token": r"dt0[a-z][0-9]{2}\.[0-9A-Z]{24}\.[0-9A-Z]{64}",
    "figma-token": r"figd_[\w-]{36,}",
    "firecrawl-key": r"fc-[0-9a-f]{32}\b",
    "fly-token": r"fm2_[\w+/=-]{60,}|fo1_[\w-]{40,}",
    "github-token": rf"ghs_[0-9]+_{_JWT}|gh[pousr]_[[:alnum:]]{{20,}}|github_pat_\w{{22,}}",
    "gitlab-token": r"gl(?:pat|rtr?|dt|oas|ptt|cbt|ft|imt|agent|soat|ffct|wt)-[\w-]{20,}(?:\.\w{2}\.\w{9})?",
    "google-key": r"AIza[\w-]{35,}|GOCSPX-[\w-]{24,}",
    "google-token": r"ya29\.(?:[a-z]\.)?[\w-]{20,}(?:\.[\w-]{8,})*|1//0[\w-]{30,}",
    "grafana-token": r"glsa_\w{32,}|glc_[\w+/-]{32,}=*",
    "groq-key": r"gsk_[[:alnum:]]{40,}",
    "heroku-token": r"HRKU-[\w-]{36,}",
    "hubspot-token": r"pat-(?:na|eu|ap)[0-9]-[0-9a-f-]{36}",
    "huggingface-token": r"hf_[[:alnum:]]{30,}",
    "langsmith-key": r"lsv2_(?:pt|sk)_\w{32,}",
    "linear-key": r"lin_(?:api|oauth)_[[:alnum:]]{32,}",
    "neon-key": r"napi_[a-z0-9]{48,}|npg_[[:alnum:]]{12}\b",
    "netlify-token": r"nf[pcoub]_[[:alnum:]]{36,}",
    "newrelic-key": r"NR(?:AK|II)-[\w-]{25,}",
    "notion-token": r"(?:ntn|secret)_[[:alnum:]]{40,}",
    "npm-token": r"npm_[[:alnum:]]{30,}",
    "openrouter-key": r"sk-or-v1-[[:alnum:]]{32,}",
    "openai-key": r"sk-[\w-]{20,}",
    "perplexity-key": r"pplx-[[:alnum:]]{40,}",
    "pinecone-key": r"pcsk_\w{40,}",
    "planetscale-token": r"pscale_(?:tkn|oauth|pw)_[\w-]{32,}",
    "posthog-key": r"ph[xsar]_[[:alnum:]]{40,}",
    "postman-key": r"PMAK-[[:alnum:]-]{50,}",
    "pulumi-token": r"pul-[0-9a-f]{40}",
    "pypi-token": r"pypi-AgE[\w-]{20,}",
    "render-key": r"rnd_[[:alnum:]]{28,}",
    "replicate-token": r"r8_[[:alnum:]]{36,}",
    "resend-key": r"re_[[:alnum:]]{8}_[[:alnum:]]{24}\b",
    "rubygems-key": r"rubygems_[0-9a-f]{48}",
    "salesforce-token": r"00D[[:alnum:]]{12,15}![\w.]{40,}\w",
    "sendgrid-key": r"SG\.[\w-]{16,}\.[\w-]{16,}",
    "sentry-token": r"sntry[su]_[\w+/=]{40,}",
    "shopify-token": r"shp(?:at|ca|pa|ss)_[[:alnum:]]{32,}",
    "slack-token": r"(?:xoxe\.)?x(?:ox[a-z]|app)-[[:alnum:]%-]{10,}",
    "sonarqube-token": r"sq[apu]_[0-9a-f]{40}",
    "square-token": r"sq0(?:atp|csp)-[\w-]{22,}",
    "stripe-key": r"[sr]k_(?:live|test)_[[:alnum:]]{16,}|whsec_[[:alnum:]+/]{24,}=*",
    "supabase-key": r"sbp_(?:v0_|oauth_)?[[:alnum:]]{40}|sb_secret_[\w-]{20,}",
    "tailscale-key": r"tskey-[a-z]+-[[:alnum:]-]{24,}",
    "tavily-key": r"tvly-[\w-]{24,}",
    "telegram-token": r"[0-9]{8,10}:AA[\w-]{33}",
    "terraform-token": r"[[:alnum:]]{14}\.atlasv1\.[\w-]{60,}",
    "twilio-key": r"SK[0-9a-f]{32}\b",
    "vault-token": r"hv[sbr]\.[\w-]{24,}",
    "vercel-token": r"vc[piark]_[[:alnum:]]{40,}",
    "xai-key": r"xai-[[:alnum:]]{60,}",
    "jwt": _JWT + r"|eyJ[\w-]{8,}\.eyJ[\w-]{4,}\.",
    # A PEM file in base64, as Kubernetes holds it.
    "private-key": r"LS0tLS1CRUdJTiB(?:QUklWQVRF|SU0EgUFJJVkFU|FQyBQUklWQVRF|PUEVOU1NIIFBSSVZB)[[:alnum:]+/]+=*",
}

_ANY: Final = "|".join(PROVIDERS.values()).encode()
# Counting characters from the start of every word would multiply the scanner's states.
_UNCOUNTED: Final = {
    "azure-key": r"[78]Q~[\w~.-]{8}",
    "telegram-token": r"[0-9]:AA[\w-]{8}",
    "terraform-token": r"\.atlasv1\.",
}
_PREFIXED: Final = [shape.encode() for kind, shape in PROVIDERS.items() if kind not in _UNCOUNTED]
_ANYWHERE: Final = [shape.encode() for shape in _UNCOUNTED.values()]
HINT: Final = b"%b(?:%b)|%b" % (WORD_START, b"|".join(_PREFIXED), b"|".join(_ANYWHERE))
PREFILTER: Final = [b"%b(?:%b)" % (WORD_START, shape) for shape in _PREFIXED] + _ANYWHERE


def find(text: bytes) -> Iterator[Span]:
    for found in linear(rb"\b(?:%b)" % _ANY).finditer(text):
        start, end = found.span()
        if not _is_css_class(text[start : min(end, start + 64)]):
            yield span_of(text, start, end, "secret")


def at_start(text: bytes) -> bytes | None:
    found = linear(rb"\b(?:%b)" % _ANY).match(text)
    return found[0] if found and not _is_css_class(found[0][:64]) else None


def _is_css_class(head: bytes) -> bool:
    """Such as `sk-toggleable-label-arrow`."""
    return head.startswith(b"sk-") and head.islower() and not values.is_random(head)


@cache
def _shapes() -> Any:
    shapes = re2.Set.FullMatchSet(options())
    for shape in PROVIDERS.values():
        shapes.Add(shape.encode())
    shapes.Compile()
    return shapes


_KINDS: Final = tuple(PROVIDERS)


def kind_of(secret: bytes) -> str | None:
    rows = _shapes().Match(secret) if len(secret) >= 15 else None
    return _KINDS[min(rows)] if rows else None
