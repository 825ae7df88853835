// Runs oidc-provider, a certified OpenID provider, on loopback over TLS. It issues JWT access
// tokens for the client credentials grant. A request may choose the algorithm with `alg`, and change
// the claims with `claims`, in which null removes one.
//
// The clients `console` and `public-console` use the authorization code flow, and return to the
// URLs in REDIRECT_URIS. The login page asks for a name, and for claims that change the ID token.
//
// Usage: node issuer.js PORT CERTIFICATE KEY DIRECTORY GENERATION...
// Each generation is one signing key of each type, kept in DIRECTORY. The first one signs.

const { generateKeyPairSync } = require("node:crypto");
const { existsSync, readFileSync, writeFileSync } = require("node:fs");
const { createServer } = require("node:https");
const { text } = require("node:stream/consumers");

const [port, certificate, key, directory, ...generations] = process.argv.slice(2);
const KEY_TYPES = [
  ["rsa", { modulusLength: 2048 }],
  ["ec", { namedCurve: "P-256" }],
  ["ec", { namedCurve: "P-384" }],
  ["ed25519", {}],
];
const ARTIFACTS = ["AccessToken", "ClientCredentials", "Grant", "Interaction", "Session"];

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

const LOGIN_PAGE = `<!doctype html><link rel="icon" href="data:,"><form method="post">
  <input name="account"><input name="claims"><button>Sign in</button>
  <button name="cancel" value="yes">Cancel</button></form>`;
const claimsOf = new Map();

async function interact(provider, request, response) {
  if (request.method === "GET") {
    return response.setHeader("content-type", "text/html").end(LOGIN_PAGE);
  }
  const form = new URLSearchParams(await text(request));
  if (form.has("cancel")) {
    return provider.interactionFinished(request, response, { error: "access_denied" });
  }
  const { params } = await provider.interactionDetails(request, response);
  const accountId = form.get("account");
  claimsOf.set(accountId, JSON.parse(form.get("claims")));
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

// Replaces the nonce that an ID token repeats, if the account's claims name another.
function findAccount(_context, accountId, code) {
  const { nonce, ...claims } = claimsOf.get(accountId);
  if (code && nonce) code.nonce = nonce;
  return { accountId, claims: () => ({ sub: accountId, ...claims }) };
}

const redirectUris = process.env.REDIRECT_URIS?.split(" ").filter(Boolean) ?? [];
const consoleClients = [
  { client_id: "console", client_secret: "s3cret: with+signs%" },
  { client_id: "public-console", token_endpoint_auth_method: "none" },
].map((client) => ({ ...client, redirect_uris: redirectUris }));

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
    ...consoleClients,
  ],
  findAccount,
  claims: { openid: ["sub"], groups: ["roles"] },
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  ttl: {
    ...Object.fromEntries(ARTIFACTS.map((name) => [name, 600])),
    IdToken: (_context, token) => claimsOf.get(token.available.sub).lifetime ?? 600,
  },
  formats: { customizers: { jwt: changeClaims } },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      defaultResource: (_context, { clientId }) => (clientId === "shop" ? "urn:ferrymq" : undefined),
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
  const serve = provider.callback();
  server.on("request", (request, response) =>
    request.url.startsWith("/interaction/")
      ? interact(provider, request, response)
      : serve(request, response),
  );
  console.log("ready");
});
