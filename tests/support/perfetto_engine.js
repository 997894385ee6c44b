// Runs the trace processor of Perfetto's viewer, which is built for a browser's worker, on standard
// input and output. It gets no means to reach a network.
// Usage: node perfetto_engine.js <the folder of engine_bundle.js>
"use strict";
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];
const worker = vm.createContext({
  console: { log() {}, warn() {}, error: console.error },
  location: { href: "file:///engine_bundle.js" },
  WorkerGlobalScope: class {},
  XMLHttpRequest: class {
    open(_method, url) {
      this.response = fs.readFileSync(path.join(folder, path.basename(url)));
    }
    send() {}
  },
  crypto: require("crypto").webcrypto,
  performance,
  setTimeout,
  TextDecoder,
  URL,
});
vm.runInContext("self = globalThis", worker);
vm.runInContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const WorkerBytes = vm.runInContext("Uint8Array", worker);
const port = { postMessage: (bytes) => process.stdout.write(Buffer.from(bytes)) };
worker.onmessage({ data: port });
process.stdin.on("data", (bytes) => port.onmessage({ data: new WorkerBytes(bytes) }));
