const rhea = require("rhea");

const port = process.env.FERRYMQ_PORT ?? 5672;
const broker = rhea.connect({ host: "localhost", port });
const order = { item: "ferry ticket", count: 2, return: true };

const sender = broker.open_sender("orders");
sender.once("sendable", () => sender.send({ durable: true, body: order }));
sender.on("accepted", () => broker.close());
sender.on("rejected", ({ delivery }) => {
  throw new Error(delivery.remote_state.error.description);
});
