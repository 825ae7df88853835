// The driver for @stomp/stompjs, which uses a WebSocket in a browser and TCP or TLS in Node.

const net = require("node:net");
const tls = require("node:tls");
const { Client, StompSocketState } = require("@stomp/stompjs");

class TcpSocket {
  readyState = StompSocketState.CONNECTING;

  constructor(port, ca) {
    this.url = `tcp://127.0.0.1:${port}`;
    this.socket = (ca ? tls : net).connect({ host: "127.0.0.1", port, noDelay: true, ca });
    this.socket.on(ca ? "secureConnect" : "connect", () => {
      this.readyState = StompSocketState.OPEN;
      this.onopen?.();
    });
    this.socket.on("data", (chunk) => this.onmessage?.({ data: new Uint8Array(chunk).buffer }));
    this.socket.on("error", (error) => this.onerror?.(error));
    this.socket.on("close", () => {
      this.readyState = StompSocketState.CLOSED;
      this.onclose?.({});
    });
  }

  send(data) {
    this.socket.write(Buffer.from(data));
  }

  close() {
    this.socket.end();
  }
}

/** Connects, lets `work` produce a result through its callback, and disconnects. */
async function connected({ port, user, password, ca, websocket }, work) {
  const client = new Client({
    ...(websocket ? { brokerURL: websocket } : { webSocketFactory: () => new TcpSocket(port, ca) }),
    connectHeaders: user ? { login: user, passcode: password } : {},
    reconnectDelay: 0,
  });
  try {
    return await new Promise((resolve, reject) => {
      client.onConnect = () => work(client, resolve);
      client.onStompError = (frame) => reject(new Error(frame.headers.message));
      client.onWebSocketClose = () => reject(new Error("the broker closed the socket"));
      client.activate();
    });
  } finally {
    await client.deactivate();
  }
}

exports.send = (config, destination, { headers, body }) =>
  connected(config, (client, done) => {
    client.watchForReceipt("sent", () => done());
    client.publish({
      destination,
      headers: { ...headers, receipt: "sent" },
      binaryBody: Buffer.from(body, "hex"),
    });
  });

exports.receive = (config, destination) =>
  connected(config, (client, done) => {
    const onMessage = (message) => {
      message.ack();
      done({ headers: message.headers, body: Buffer.from(message.binaryBody).toString("hex") });
    };
    client.subscribe(destination, onMessage, { ack: "client-individual" });
  });
