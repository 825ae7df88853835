// Finds an installed browser.

const fs = require("node:fs");
const path = require("node:path");

/** Returns the file that the environment `variable` names, or the first of `names` on the PATH. */
exports.findBrowser = (variable, names) => {
  const directories = process.env.PATH.split(path.delimiter);
  const candidates = names.flatMap((name) => directories.map((within) => path.join(within, name)));
  const found = process.env[variable] ?? candidates.find(fs.existsSync);
  if (!found) throw new Error(`no ${names[0]} on the PATH: install it, or name one in ${variable}`);
  return found;
};
