//! Logs a browser in at the OIDC issuer, with the authorization code flow (OpenID Connect Core 1.0,
//! section 3.1) and PKCE (RFC 7636).
//!
//! The broker stores nothing about a login in progress. The browser keeps a random *ticket* in a
//! cookie, and the `state`, the `nonce` and the code verifier are keyed hashes of that ticket.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use ferrymq_net::read_password_file;
use jsonwebtoken::get_current_timestamp;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use subtle::ConstantTimeEq;
use tokio::time::timeout;
use url::{Position, Url, form_urlencoded};

use super::client::{Client, check_transport};
use super::oidc::Issuer;
use super::{Failure, Identity};
use crate::login_scheduler::LoginScheduler;
use crate::password::sign;

/// How long a user has to log in at the issuer.
const TICKET_LIFETIME: Duration = Duration::from_secs(10 * 60);

/// How many codes are exchanged at once. Any stranger can make the broker present one.
const MAX_EXCHANGES: usize = 8;

/// The `[oidc.console]` table of the users file.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SignOnSettings {
    urls: Vec<Url>,
    client_id: String,
    client_secret: Option<String>,
    client_secret_file: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    scopes: Vec<String>,
    roles_claim: Option<String>,
}

/// The console as a client of the issuer.
pub(super) struct RelyingParty {
    settings: SignOnSettings,
    client_secret: Option<String>,
    client: Client,
    scheduler: LoginScheduler,
}

/// The start of a single sign-on.
pub struct SignOnRequest {
    /// The page of the issuer to which the browser is sent.
    pub url: Url,
    /// The secret that the browser must present when it returns.
    pub ticket: String,
}

/// The query with which the issuer sends the browser back (RFC 6749, section 4.1.2).
#[derive(Deserialize)]
pub struct SignOnResponse {
    state: Option<String>,
    code: Option<String>,
    iss: Option<String>,
    error: Option<String>,
}

/// One browser's login in progress.
pub(super) struct Attempt<'a> {
    /// The broker's key for the hashes of the ticket.
    pub(super) secret: &'a [u8],
    pub(super) ticket: &'a str,
    pub(super) redirect_uri: &'a Url,
}

/// The token endpoint's answer (RFC 6749, sections 5.1 and 5.2).
#[derive(Deserialize)]
struct TokenResponse {
    id_token: Option<String>,
    error: Option<String>,
}

/// Returns a new ticket, which is its expiry and 256 random bits.
pub(super) fn new_ticket() -> String {
    let random = BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
    format!("{}.{random}", get_current_timestamp() + TICKET_LIFETIME.as_secs())
}

impl Attempt<'_> {
    /// Returns the secret value of this attempt that has this purpose.
    fn derive(&self, purpose: &str) -> String {
        let input = format!("{purpose} {} {}", self.redirect_uri, self.ticket);
        BASE64_URL_SAFE_NO_PAD.encode(sign(self.secret, input.as_bytes()))
    }

    /// Returns the code in `response`, if that answers this attempt in time.
    fn code<'r>(&self, response: &'r SignOnResponse, issuer: &str) -> Result<&'r str, String> {
        let state = response.state.as_deref().unwrap_or_default();
        if !bool::from(self.derive("state").as_bytes().ct_eq(state.as_bytes())) {
            return Err("this is not the single sign-on that this browser began last".into());
        }
        let expires = self.ticket.split_once('.').and_then(|(expires, _)| expires.parse().ok());
        if expires.is_none_or(|expires: u64| expires <= get_current_timestamp()) {
            return Err("the single sign-on took too long".into());
        }
        // RFC 9207, section 2.4.
        if response.iss.as_ref().is_some_and(|named| named != issuer) {
            return Err("the answer is from another issuer".into());
        }
        response.code.as_deref().ok_or_else(|| refusal(response.error.as_deref()))
    }
}

impl RelyingParty {
    /// Checks the settings, and reads the secret from a file that is relative to `base`.
    pub(super) fn new(
        settings: SignOnSettings,
        base: &Path,
        client: Client,
    ) -> Result<Self, String> {
        let is_base = |url: &Url| {
            let is_bare = url.username().is_empty() && url[Position::AfterPath..].is_empty();
            check_transport(url, true).is_ok() && is_bare && url.path().ends_with('/')
        };
        if settings.urls.is_empty() || !settings.urls.iter().all(is_base) {
            return Err(
                "console.urls must list the console's URLs, each of which ends with / and \
                        uses https:// unless it is on loopback"
                    .into(),
            );
        }
        let client_secret = match (&settings.client_secret, &settings.client_secret_file) {
            (Some(_), Some(_)) => {
                return Err("console takes only one of client_secret and client_secret_file".into());
            }
            (None, Some(file)) => Some(read_password_file(&base.join(file))?),
            (secret, None) => secret.clone(),
        };
        if settings.client_id.is_empty() || client_secret.as_deref() == Some("") {
            return Err("the client id and the client secret of console must not be empty".into());
        }
        Ok(Self { settings, client_secret, client, scheduler: LoginScheduler::new(MAX_EXCHANGES) })
    }

    /// Returns the console's URL that has this host and port, or else its first URL.
    pub(super) fn console_url(&self, host: &str) -> &Url {
        let urls = &self.settings.urls;
        let has_host =
            |url: &&Url| url[Position::BeforeHost..Position::AfterPort].eq_ignore_ascii_case(host);
        urls.iter().find(has_host).unwrap_or(&urls[0])
    }

    /// Returns the URL of the authentication request (OpenID Connect Core 1.0, section 3.1.2.1).
    pub(super) async fn request_url(
        &self,
        issuer: &Issuer,
        attempt: &Attempt<'_>,
        forces_login: bool,
    ) -> Result<Url, String> {
        let mut url = issuer.endpoints().await?.authorization;
        let more_scopes = self.settings.scopes.iter().filter(|scope| *scope != "openid");
        let scope = more_scopes.fold("openid".to_owned(), |all, scope| format!("{all} {scope}"));
        let challenge = digest(&SHA256, attempt.derive("verifier").as_bytes());
        url.query_pairs_mut()
            .append_pair("response_type", "code")
            .append_pair("client_id", &self.settings.client_id)
            .append_pair("redirect_uri", attempt.redirect_uri.as_str())
            .append_pair("scope", &scope)
            .append_pair("state", &attempt.derive("state"))
            .append_pair("nonce", &attempt.derive("nonce"))
            .append_pair("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(challenge))
            .append_pair("code_challenge_method", "S256")
            .extend_pairs(forces_login.then_some(("prompt", "login")));
        Ok(url)
    }

    /// Exchanges the code in `response` for an ID token, and returns the user whom that names.
    pub(super) async fn identify(
        &self,
        issuer: &Issuer,
        from: IpAddr,
        attempt: &Attempt<'_>,
        response: &SignOnResponse,
    ) -> Result<Identity, Failure> {
        let code = attempt.code(response, &issuer.settings.issuer).map_err(Failure::Invalid)?;
        let endpoint = issuer.endpoints().await.map_err(Failure::Unavailable)?.token;
        let limit = issuer.settings.timeout;
        let answer = timeout(limit, self.exchange(&endpoint, from, attempt, code)).await;
        let answer =
            answer.unwrap_or_else(|_| Err(format!("{endpoint}: no answer within {limit:?}")));
        let TokenResponse { id_token, error } = answer.map_err(Failure::Unavailable)?;
        let token = id_token.ok_or_else(|| Failure::Invalid(refusal(error.as_deref())))?;
        let SignOnSettings { client_id, roles_claim, .. } = &self.settings;
        let claims = issuer.verified_claims(&token, client_id).await?;
        check_id_token(&claims, client_id, &attempt.derive("nonce"))
            .and_then(|()| issuer.identify(&claims, roles_claim.as_deref()))
            .map_err(Failure::Invalid)
    }

    async fn exchange(
        &self,
        endpoint: &Url,
        from: IpAddr,
        attempt: &Attempt<'_>,
        code: &str,
    ) -> Result<TokenResponse, String> {
        let client_id = &self.settings.client_id;
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "authorization_code")
            .append_pair("code", code)
            .append_pair("redirect_uri", attempt.redirect_uri.as_str())
            .append_pair("code_verifier", &attempt.derive("verifier"))
            .extend_pairs(self.client_secret.is_none().then_some(("client_id", client_id)))
            .finish();
        // Both parts are form-encoded first (RFC 6749, section 2.3.1).
        let encode =
            |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        let authorization = self.client_secret.as_ref().map(|secret| {
            let login = format!("{}:{}", encode(client_id), encode(secret));
            format!("Basic {}", BASE64_STANDARD.encode(login))
        });
        let _turn = self.scheduler.turn(from).await;
        self.client.post_form(endpoint, form, authorization).await
    }
}

/// Makes the checks that an ID token needs beyond those of any token (OpenID Connect Core 1.0,
/// section 3.1.3.7).
fn check_id_token(claims: &Value, client_id: &str, nonce: &str) -> Result<(), String> {
    let audiences = claims["aud"].as_array().into_iter().flatten();
    if audiences.chain(claims.get("azp")).any(|party| party != client_id) {
        return Err("the ID token names another client".into());
    }
    if claims["nonce"] != nonce {
        return Err("the ID token has the nonce of another login".into());
    }
    Ok(())
}

/// Describes an issuer's error code. Any other text is left out, because the query can be forged.
fn refusal(error: Option<&str>) -> String {
    let is_code = |code: &&str| {
        code.len() <= 64 && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    format!(
        "the issuer refused the login: {}",
        error.filter(is_code).unwrap_or("it gave no reason")
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_code_is_accepted_only_with_the_state_of_a_current_ticket_and_from_the_issuer() {
        let redirect_uri = &"https://mq.example/callback".parse().unwrap();
        let attempt = |ticket| Attempt { secret: b"secret", ticket, redirect_uri };
        let answer = |to: &Attempt, iss: &str| SignOnResponse {
            state: Some(to.derive("state")),
            code: Some("code".into()),
            iss: Some(iss.into()),
            error: None,
        };
        let tickets = [new_ticket(), new_ticket()];
        let (own, other, old) = (attempt(&tickets[0]), attempt(&tickets[1]), attempt("1.random"));
        assert_eq!(own.code(&answer(&own, "a"), "a"), Ok("code"));
        assert!(own.code(&answer(&other, "a"), "a").unwrap_err().contains("this browser"));
        assert!(own.code(&answer(&own, "b"), "a").unwrap_err().contains("another issuer"));
        assert!(old.code(&answer(&old, "a"), "a").unwrap_err().contains("too long"));
    }

    #[test]
    fn an_id_token_must_have_the_nonce_and_name_no_other_client() {
        let is_valid = |claims| check_id_token(&claims, "console", "n").is_ok();
        assert!(is_valid(json!({"aud": "console", "nonce": "n"})));
        assert!(is_valid(json!({"aud": ["console"], "azp": "console", "nonce": "n"})));
        assert!(!is_valid(json!({"aud": "console"})));
        assert!(!is_valid(json!({"aud": "console", "nonce": "m"})));
        assert!(!is_valid(json!({"aud": ["console", "shop"], "nonce": "n"})));
        assert!(!is_valid(json!({"aud": "console", "azp": "shop", "nonce": "n"})));
    }
}
