// Runs the TypeScript SDK's client once for each job in the JSON argument, and prints what each one saw.
import * as current from "@modelcontextprotocol/client";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const first = { Client, SSEClientTransport, StreamableHTTPClientTransport };

async function run({ name, url, mode, tool, args }) {
  const sdk = mode === "auto" ? current : first;
  const client = new sdk.Client({ name, version: "1" }, mode === "auto" ? { versionNegotiation: { mode } } : {});
  const Transport = mode === "sse" ? sdk.SSEClientTransport : sdk.StreamableHTTPClientTransport;
  await client.connect(new Transport(new URL(url)));
  const { tools } = await client.listTools();
  const { content } = await client.callTool({ name: tool, arguments: args });
  const { resources } = await client.listResources();
  await client.readResource({ uri: resources[0].uri });
  await client.close();
  return { tools: tools.length, text: content[0].text };
}

const jobs = JSON.parse(process.argv[2]);
console.log(JSON.stringify(Object.fromEntries(await Promise.all(jobs.map(async (job) => [job.name, await run(job)])))));
