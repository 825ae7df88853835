// Starts headless Chromium: the one that CHROMIUM names, or else the first on the PATH.

const fs = require("node:fs");
const path = require("node:path");
const { chromium } = require("playwright-core");

const NAMES = ["chromium", "chromium-browser", "google-chrome"];
const OFFLINE = [
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-gpu",
  "--disable-quic",
  "--disable-sync",
  "--no-first-run",
  "--no-proxy-server",
  // Names under .test resolve to loopback, which gives tests foreign origins. No other name
  // resolves.
  "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
];

function executable() {
  const directories = process.env.PATH.split(path.delimiter);
  const candidates = NAMES.flatMap((name) => directories.map((within) => path.join(within, name)));
  const found = process.env.CHROMIUM ?? candidates.find(fs.existsSync);
  if (!found) throw new Error("no Chromium on the PATH: install it, or name one in CHROMIUM");
  return found;
}

/** Resolves to a Playwright `Browser`, which the caller closes. */
exports.launch = (...flags) =>
  chromium.launch({ executablePath: executable(), args: [...OFFLINE, ...flags] });
