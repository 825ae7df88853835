// A load from rhea with its default settings. tracker.py describes the arguments.
const rhea = require("rhea");

const WINDOW = 1000;
const [url, address, warmUp, seconds] = process.argv.slice(2);
const { hostname: host, port, username, password } = new URL(url);
const body = (number) => String(number).padStart(1024);
let started;
let [sent, received, measured] = [0, 0, 0];

// Each connection has its own container, because ActiveMQ Classic allows one connection per
// container.
const options = { host, port, ...(username && { username, password }) };
const connect = () => rhea.create_container().connect({ ...options });
const receiver = connect().open_receiver(address);
const sender = connect().open_sender(address);

function report(error) {
  const took = (Date.now() - started) / 1000;
  const figures = { rate: measured / took, started: started / 1000, seconds: took, error };
  process.stdout.write(`${JSON.stringify(figures)}\n`, () => process.exit());
}

function send() {
  started ??= Date.now() + 1000 * warmUp;
  const open = Date.now() < started + 1000 * seconds;
  while (open && sender.sendable() && sent - received < WINDOW) {
    sender.send({ body: body(++sent) });
  }
  if (!open && received === sent) report(null);
}

sender.on("sendable", send);
receiver.on("message", ({ message }) => {
  if (message.body !== body(++received)) {
    return report(`message ${received} was lost, reordered or altered`);
  }
  if (Date.now() >= started) measured++;
  send();
});
