// Runs oidc-provider, a certified OpenID provider, on loopback over TLS. It issues JWT access
// tokens for the client credentials grant. A request may choose the algorithm with `alg`, and change
// the claims with `claims`, in which null removes one.
//
// Usage: node issuer.js PORT CERTIFICATE KEY DIRECTORY GENERATION...
// Each generation is one signing key of each type, kept in DIRECTORY. The first one signs.

const { generateKeyPairSync } = require("node:crypto");
const { existsSync, readFileSync, writeFileSync } = require("node:fs");
const { createServer } = require("node:https");

const [port, certificate, key, directory, ...generations] = process.argv.slice(2);
const KEY_TYPES = [
  ["rsa", { modulusLength: 2048 }],
  ["ec", { namedCurve: "P-256" }],
  ["ec", { namedCurve: "P-384" }],
  ["ed25519", {}],
];

function keysOf(generation) {
  const file = `${directory}/${generation}.json`;
  if (!existsSync(file)) {
    const keys = KEY_TYPES.map(([type, options], index) => ({
      ...generateKeyPairSync(type, options).privateKey.export({ format: "jwk" }),
      kid: `${generation}-${index}`,
    }));
    writeFileSync(file, JSON.stringify(keys));
  }
  return JSON.parse(readFileSync(file));
}

function changeClaims(context, _token, { payload }) {
  for (const [name, value] of Object.entries(JSON.parse(context.oidc.body.claims))) {
    // The provider insists on an audience, so a removed claim disappears only when it is encoded.
    payload[name] = value ?? { toJSON: () => undefined };
  }
}

const settings = {
  jwks: { keys: generations.flatMap(keysOf) },
  clients: [
    {
      client_id: "shop",
      client_secret: "secret",
      grant_types: ["client_credentials"],
      redirect_uris: [],
      response_types: [],
    },
  ],
  ttl: { ClientCredentials: 600 },
  formats: { customizers: { jwt: changeClaims } },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      defaultResource: () => "urn:ferrymq",
      getResourceServerInfo: (context) => ({
        scope: "",
        audience: "ferrymq",
        accessTokenFormat: "jwt",
        jwt: { sign: { alg: context.oidc.body.alg } },
      }),
    },
  },
};

const server = createServer({ cert: readFileSync(certificate), key: readFileSync(key) });
server.listen(Number(port), "127.0.0.1", async () => {
  const { Provider } = await import("oidc-provider");
  const provider = new Provider(`https://127.0.0.1:${server.address().port}`, settings);
  provider.on("server_error", (_context, error) => console.error(error));
  server.on("request", provider.callback());
  console.log("ready");
});
