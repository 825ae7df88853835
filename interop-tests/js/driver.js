// Runs one JavaScript client for the tests. harness/drivers.py describes the requests.
// With a host after the client's name, it runs in a browser, on a page from that host.

const fs = require("node:fs");
const readline = require("node:readline");

async function respond(client, { op, address, message, ca, ...config }) {
  try {
    config.ca = ca && fs.readFileSync(ca, "utf8");
    return { message: await client[op](config, address, message) };
  } catch (error) {
    return { error: String(error.stack ?? error) };
  }
}

async function main(name, host) {
  const client = host ? await require("./browser.js")(name, host) : require(`./${name}.js`);
  for await (const line of readline.createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await respond(client, JSON.parse(line))));
  }
  await client.close?.();
  process.exit();
}

main(...process.argv.slice(2));
