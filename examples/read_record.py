"""Report on the last day's tool calls, and show what was asked in those that failed."""

import mcp_audit

with mcp_audit.open_record() as record:
    for tool in record.stats("method:tools/call since:1d").items:
        print(f"{tool.server} {tool.tool!r}: {tool.calls} calls, {tool.errors} failed")

    for call in record.calls("method:tools/call status:error since:1d", limit=10):
        request = record.call(call.id).frames[0]
        print(f"{call.started_at:%H:%M:%S} {call.status}: {request.data!r}")
