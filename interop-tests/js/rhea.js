// The driver for rhea, which can send any AMQP type but reports every number as a plain "number".

const rhea = require("rhea");

const FIELDS = [
  "durable",
  "priority",
  "subject",
  "correlation_id",
  "reply_to",
  "group_id",
  "content_type",
];
const SECTIONS = { 0x75: "data", 0x76: "sequence" };

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value)]));
}

function fromPair([type, value]) {
  if (type === "null") return null;
  if (type === "binary") return Buffer.from(value, "hex");
  if (type === "list") return value.map(fromPair);
  if (type === "map") return mapValues(value, fromPair);
  return rhea.types[`wrap_${type}`](value);
}

function toPair(value) {
  if (value === null || value === undefined) return ["null", null];
  if (Buffer.isBuffer(value)) return ["binary", value.toString("hex")];
  if (Array.isArray(value)) return ["list", value.map(toPair)];
  if (typeof value === "object") return ["map", mapValues(value, toPair)];
  return [typeof value, value];
}

function fields(message, missing) {
  return Object.fromEntries(FIELDS.map((field) => [field, message[field] ?? missing]));
}

function build(message) {
  const body = fromPair(message.body);
  return {
    ...fields(message, undefined),
    application_properties: fromPair(message.properties),
    message_annotations: fromPair(message.annotations),
    body: message.section === "value" ? body : rhea.message[`${message.section}_section`](body),
  };
}

function describe(message) {
  const section = SECTIONS[message.body?.typecode];
  return {
    ...fields(message, null),
    section: section ?? "value",
    body: toPair(section ? message.body.content : message.body),
    properties: toPair(message.application_properties ?? {}),
  };
}

/** Connects, lets `work` produce a result through its callback, and disconnects. */
function connected({ port, user, password, ca, websocket }, work) {
  return new Promise((resolve, reject) => {
    const container = rhea.create_container();
    const options = { host: "127.0.0.1", port, reconnect: false };
    if (user) Object.assign(options, { username: user, password });
    if (websocket) {
      const dial = container.websocket_connect(WebSocket);
      options.connection_details = dial(websocket, ["binary", "AMQPWSB10", "amqp"]);
    } else if (ca) {
      Object.assign(options, { transport: "tls", servername: "localhost", ca });
    }
    const connection = container.connect(options);
    container.on("error", reject);
    connection.on("rejected", ({ delivery }) => reject(delivery.remote_state.error));
    connection.on("disconnected", () => reject(new Error("the broker closed the socket")));
    work(connection, (result) => {
      connection.on("connection_close", () => resolve(result));
      connection.close();
    });
  });
}

exports.send = (config, address, message) =>
  connected(config, (connection, done) => {
    const sender = connection.open_sender(address);
    sender.once("sendable", () => sender.send(build(message)));
    sender.once("accepted", () => done());
  });

exports.receive = (config, address) =>
  connected(config, (connection, done) => {
    connection.open_receiver(address).once("message", ({ message }) => done(describe(message)));
  });
