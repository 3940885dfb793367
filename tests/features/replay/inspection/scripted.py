"""A stdio server of 2025-11-25 that behaves as the JSON in its argument says."""

import json
import sys

SCRIPT = json.loads(sys.argv[1])
ECHO = {"name": "echo", "description": "Echoes.", "inputSchema": {"type": "object"}}
PAGES = SCRIPT.get("pages", {"first": {"tools": [ECHO]}})


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    request = json.loads(line)
    method, params = request.get("method"), request.get("params", {})
    if method == SCRIPT.get("exit_on"):
        print("Out of luck.", file=sys.stderr)
        sys.exit(3)
    if "id" not in request or method == SCRIPT.get("ignore"):
        continue
    if method == "initialize":
        capabilities = {name: {} for name in SCRIPT.get("declares", ["tools"])}
        info = {"name": "scripted", "version": "1"}
        greeting = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": info}
        send(id=request["id"], result=greeting)
    elif method == "tools/list":
        send(id=request["id"], result=PAGES[params.get("cursor", "first")])
    elif method == "tools/call" and "task" in params:
        send(id=request["id"], result={"task": {"taskId": "t", "status": "working"}})
    elif method == "tasks/result":
        send(id=request["id"], result={"content": [{"type": "text", "text": "Done at last."}]})
    elif method == "tools/call":
        echo = {"result": {"content": [{"type": "text", "text": json.dumps(params["arguments"])}]}}
        send(id=request["id"], **SCRIPT.get("answer", echo))
    else:
        send(id=request["id"], error={"code": -32601, "message": "Unknown method."})
