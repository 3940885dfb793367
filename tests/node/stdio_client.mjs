// The official TypeScript client. Reads a server's command and a list of tool calls, and prints their results.
import { json } from "node:stream/consumers";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { CreateMessageRequestSchema, ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const [[command, ...args], calls] = await json(process.stdin);
const client = new Client({ name: "typescript", version: "1" }, { capabilities: { sampling: {}, elicitation: {} } });
client.setRequestHandler(CreateMessageRequestSchema, () => ({
  role: "assistant",
  model: "none",
  content: { type: "text", text: "sampled words" },
}));
client.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: { name: "elicited words" } }));

await client.connect(new StdioClientTransport({ command, args, env: { MCP_AUDIT_HOME: process.env.MCP_AUDIT_HOME } }));
await client.listTools();
for (const [name, values] of calls) {
  console.log(JSON.stringify(await client.callTool({ name, arguments: values }, undefined, { onprogress() {} })));
}
await client.close();
