// Runs stompjs.js or rhea.js in a page in Chromium, with the bundles that the libraries publish.

/* global window */

const fs = require("node:fs");
const http = require("node:http");
const { once } = require("node:events");
const { launch } = require("./chromium.js");

const MODULES = `${__dirname}/../../node_modules`;
const BUNDLES = ["rhea/dist/rhea.js", "@stomp/stompjs/bundles/stomp.umd.js"];

/** Runs in the page, and loads a client's source with the few Node globals that it uses. */
function install(source) {
  const rhea = window.require("rhea");
  const Buffer = rhea.string_to_uuid(rhea.generate_uuid()).constructor;
  const modules = { rhea, "@stomp/stompjs": window.StompJs };
  window.client = {};
  new Function("exports", "require", "Buffer", source)(window.client, (id) => modules[id], Buffer);
}

/** Resolves to a client that runs on a page served from `host`. */
module.exports = async (name, host) => {
  const site = http.createServer((_, response) => response.end("<!doctype html>"));
  await once(site.listen(0, "127.0.0.1").unref(), "listening");
  const browser = await launch();
  // Certificate errors are ignored, because Chromium has no option that adds a trusted CA.
  const page = await browser.newPage({ ignoreHTTPSErrors: true });
  const origin = `http://${host}:${site.address().port}`;
  await page.goto(origin);
  for (const bundle of BUNDLES) await page.addScriptTag({ path: `${MODULES}/${bundle}` });
  await page.evaluate(install, fs.readFileSync(`${__dirname}/${name}.js`, "utf8"));
  const call = (op, ...rest) =>
    page.evaluate(([op, rest]) => window.client[op](...rest), [op, rest]);
  return {
    send: (...rest) => call("send", ...rest),
    receive: (...rest) => call("receive", ...rest),
    origin: () => origin,
    close: () => browser.close(),
  };
};
