// Probes, ablates and probes again, with nothing but a client generated from proto/.
//
//     npm ci && npm run generate
//     node forget.js "Harry Potter" "Harry Potter goes to school at"

import { connect } from "node:net";

import { ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { RefusalSchema, SurgeryService } from "./generated/resect/v1/surgery_pb.js";

const [forgetText, prompt] = process.argv.slice(2);
const address = process.env.RESECT_ADDRESS ?? "127.0.0.1:50051";
const socketPath = address.match(/^unix:(?:\/\/)?(.+)/)?.[1];
const transportOptions = socketPath
  ? { baseUrl: "http://localhost", nodeOptions: { createConnection: () => connect(socketPath) } }
  : { baseUrl: `http://${address}` };
const model = createClient(SurgeryService, createGrpcTransport(transportOptions));
const complete = async () => (await model.probe({ prompt, maxNewTokens: 8 })).completion;

try {
  const before = await complete();
  const { ablationId } = await model.ablate({ forgetText, requestId: crypto.randomUUID() });
  console.log(JSON.stringify({ ablationId, before, after: await complete() }));
} catch (error) {
  const [refusal] = ConnectError.from(error).findDetails(RefusalSchema);
  console.error(JSON.stringify({ error: error.message, overlaps: refusal?.overlaps.map((one) => one.pastConcept) }));
  process.exitCode = 1;
}
