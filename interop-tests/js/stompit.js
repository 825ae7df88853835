// The driver for stompit, which streams bodies and adds no content-length of its own.

const { buffer } = require("node:stream/consumers");
const stompit = require("stompit");

/** Connects, lets `work` produce a result through its callback, and disconnects. */
function connected({ port, user, password, ca }, work) {
  const options = { host: "127.0.0.1", port, noDelay: true, timeout: 0 };
  if (user) options.connectHeaders = { login: user, passcode: password };
  if (ca) Object.assign(options, { ssl: true, ca });
  return new Promise((resolve, reject) => {
    stompit.connect(options, (error, client) => {
      if (error) return reject(error);
      client.on("error", reject);
      work(client, (result) => {
        client.disconnect((error) => (error ? reject(error) : resolve(result)));
      });
    });
  });
}

exports.send = (config, destination, { headers, body }) =>
  connected(config, (client, done) => {
    const bytes = Buffer.from(body, "hex");
    const length = bytes.includes(0) ? { "content-length": bytes.length } : {};
    client.send({ ...headers, ...length, destination }, { onReceipt: () => done() }).end(bytes);
  });

exports.receive = (config, destination) =>
  connected(config, (client, done) => {
    client.subscribe({ destination, ack: "client-individual" }, async (error, message) => {
      if (error) return; // the client's own "error" event reports it
      const body = await buffer(message);
      client.ack(message);
      const headers = Object.entries(message.headers).map(([name, value]) => [name, `${value}`]);
      done({ headers: Object.fromEntries(headers), body: body.toString("hex") });
    });
  });
