// Starts headless Chromium: the one that CHROMIUM names, or else the first on the PATH.

const { chromium } = require("playwright-core");
const { findBrowser } = require("./executable.js");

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

/** Resolves to a Playwright `Browser`, which the caller closes. */
exports.launch = (...flags) =>
  chromium.launch({ executablePath: findBrowser("CHROMIUM", NAMES), args: [...OFFLINE, ...flags] });
