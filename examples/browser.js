const port = new URLSearchParams(location.search).get("port") ?? 61614;
const broker = new StompJs.Client({ brokerURL: `ws://localhost:${Number(port)}` });
const button = document.querySelector("#send");

button.onclick = () => {
  const body = JSON.stringify({ item: "ferry ticket", count: 2, return: true });
  broker.publish({ destination: "/queue/orders", body, headers: { "body-type": "map" } });
};

function receive(message) {
  document.querySelector("#received").append(`${message.body}\n`);
  message.ack();
}

broker.onConnect = () => {
  broker.subscribe("/queue/orders", receive, { ack: "client-individual" });
  button.disabled = false;
};
broker.onWebSocketClose = () => (button.disabled = true);
broker.activate();
