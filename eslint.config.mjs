import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".venv/", "**/target/"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.node },
    rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" },
  },
  {
    files: ["crates/admin/src/console/**"],
    languageOptions: { globals: globals.browser, sourceType: "script" },
  },
  {
    files: ["examples/browser.js"],
    languageOptions: { globals: { ...globals.browser, StompJs: "readonly" }, sourceType: "script" },
  },
];
