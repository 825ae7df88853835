// Starts headless Firefox: the one that FIREFOX names, or else the first on the PATH. Playwright
// drives a stock Firefox through WebDriver BiDi.

const { firefox } = require("playwright-core");
const { findBrowser } = require("./executable.js");

// No name resolves, so Firefox reaches only the addresses that a test gives it.
const OFFLINE = {
  "network.captive-portal-service.enabled": false,
  "network.connectivity-service.enabled": false,
  "network.dns.disabled": true,
  "network.proxy.type": 0,
  "network.trr.mode": 5,
};

/** Resolves to a Playwright `Browser`, which the caller closes. */
exports.launch = () =>
  firefox.launch({
    channel: "moz-firefox",
    executablePath: findBrowser("FIREFOX", ["firefox-esr", "firefox"]),
    firefoxUserPrefs: OFFLINE,
    // With this variable, Firefox exits instead of connecting to an outside address.
    env: { ...process.env, MOZ_DISABLE_NONLOCAL_CONNECTIONS: "1" },
  });
