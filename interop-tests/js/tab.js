// Drives a browser for harness/browser.py. Each request and each response is one line of JSON.
//
// Usage: node tab.js chromium|firefox
//
//   {"open": {...}}             a fresh tab, with these options for its context
//   {"calls": [[name, args]]}   a chain of Playwright calls from the page; null args read a property
//   {"texts": selector}         the text of each matching element
//   {"log": true}               the errors that the tab has had so far
/* global document */

const readline = require("node:readline");
const { launch } = require(`./${process.argv[2]}.js`);

async function open(browser, { timeout, otherOrigins = [], ...options }) {
  const page = await (await browser.newContext(options)).newPage();
  const [errors, origins] = [[], [options.baseURL, ...otherOrigins]];
  page.setDefaultTimeout(timeout);
  page.on("pageerror", (error) => errors.push(`script error: ${error}`));
  page.on("dialog", (dialog) => errors.push(`dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("console", (line) => {
    // Chromium logs every HTTP status of 400 and above. The tests check statuses themselves.
    if (!line.text().startsWith("Failed to load resource")) errors.push(line.text());
  });
  page.on("request", (request) => {
    const url = request.url();
    if (!origins.includes(new URL(url).origin)) errors.push(`request to elsewhere: ${url}`);
  });
  await page.addInitScript(() => {
    document.addEventListener("securitypolicyviolation", (event) =>
      console.error(`policy violation: ${event.violatedDirective}`),
    );
  });
  return { page, errors };
}

async function callChain(value, calls) {
  for (const [name, args] of calls) value = await (args ? value[name](...args) : value[name]);
  return value ?? null;
}

// Returns the texts that match once the page has loaded, and retries if a navigation interrupts.
async function texts(page, selector) {
  await page.waitForLoadState();
  const found = page.locator(selector).allInnerTexts();
  return found.catch((error) =>
    /navigation/.test(error) ? texts(page, selector) : Promise.reject(error),
  );
}

async function main() {
  const browser = await launch();
  let tab;
  async function respond(request) {
    if (request.log) return tab.errors;
    if (request.open) {
      await tab?.page.context().close();
      tab = await open(browser, request.open);
      return null;
    }
    return request.texts ? texts(tab.page, request.texts) : callChain(tab.page, request.calls);
  }
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const settled = await respond(JSON.parse(line)).then(
      (value) => ({ value }),
      (error) => ({ error: String(error) }),
    );
    console.log(JSON.stringify(settled));
  }
  await browser.close();
}

main();
