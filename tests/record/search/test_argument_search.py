import asyncio
import json

from mcp_audit import filters
from mcp_audit.filters import Facts
from mcp_audit.record.opening import open_store
from tests.support.traffic import Traffic, request

SECRET = "ghp_" + "aB3dE6gH9" * 4
VALUES = [
    *('"prod"', '" PROD "', r'"\u0070rod"', '"\uff50rod"', r'"\uff50rod"', '"x/../prod"', '["dev", "prod"]', '"dev"'),
    *("100", "1e2", '"1E2"', "1e999", "true", "null", r'"\/data\/x\/..\/hr\/pay"', '"/DATA/hr"', '"/data/other"'),
    f'["{"." * 20_000}", "prod"]',
]
QUERIES = ["prod", "pr*d", "*od", "dev,prod", "100", "100.*", ">99", "true", "null", "/data/hr/*", "*"]


def test_the_database_passes_over_no_call_that_matches(any_settings):
    message = json.dumps(request("tools/call", 1, name="deploy", arguments={"target": "VALUE"}))
    payloads = [message.replace('"VALUE"', value).encode() for value in VALUES]
    with Traffic(any_settings) as wire:
        for payload in [*payloads, message.replace("VALUE", SECRET).encode()]:
            wire.http(payload)

    async def check():
        async with open_store(any_settings) as record:

            async def found(query):
                return {call.id for call in (await record.calls(query)).items}

            for query in (f"arg.target:{value}" for value in QUERIES):
                matches = filters.parse(query).matches
                expected = {number for number, each in enumerate(payloads, 1) if matches(Facts(payloads=[each]))}
                assert expected, query
                assert await found(query) - {len(payloads) + 1} == expected, query
            assert await found(f"arg.target:{SECRET}") == {len(payloads) + 1}

    asyncio.run(check())
