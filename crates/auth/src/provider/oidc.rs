//! Verifies the JSON Web Tokens (RFC 7519) of an OAuth 2.0 or OIDC issuer.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation, decode, decode_header, get_current_timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use super::client::Client;
use super::key_set::{Endpoints, KeySet, MAX_KEY_AGE};
use super::signatures::{self, ALGORITHMS};
use super::single_sign_on::{RelyingParty, SignOnSettings};
use super::{Failure, Identity, RoleMap, Source, check_timeout, default_timeout};
use crate::user_list::MAX_NAME_SIZE;

/// How far the issuer's clock may be ahead of the broker's when a token is new.
const CLOCK_SKEW_SECONDS: u64 = 60;
const EXPIRED: &str = "the token has expired";

/// The `[oidc]` table of the users file.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OidcSettings {
    pub(super) issuer: String,
    audience: String,
    pub(super) jwks_url: Option<Url>,
    ca: Option<PathBuf>,
    algorithms: Option<Vec<Algorithm>>,
    user_claim: Option<String>,
    roles_claim: Option<String>,
    #[serde(default = "default_key_refresh", with = "humantime_serde")]
    pub(super) key_refresh: Duration,
    #[serde(default = "default_timeout", with = "humantime_serde")]
    pub(super) timeout: Duration,
    pub(crate) roles: RoleMap,
    console: Option<SignOnSettings>,
}

/// The issuer whose tokens are accepted.
pub(super) struct Issuer {
    pub(super) settings: OidcSettings,
    pub(super) source: Source,
    keys: Arc<KeySet>,
    /// The console's client, if single sign-on is set up.
    pub(super) console: Option<RelyingParty>,
}

/// Returns whether a password has the form of a token: three parts, of which the first is a JSON
/// object.
pub(crate) fn is_token(password: &str) -> bool {
    let mut parts = password.split('.');
    let header = parts.next().filter(|_| parts.count() == 2);
    let header = header.and_then(|header| BASE64_URL_SAFE_NO_PAD.decode(header).ok());
    header.is_some_and(|header| header.starts_with(b"{") && header.trim_ascii_end().ends_with(b"}"))
}

impl Issuer {
    pub(super) fn new(
        settings: OidcSettings,
        base: &Path,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        let OidcSettings { issuer, audience, ca, .. } = &settings;
        if issuer.is_empty() || audience.is_empty() {
            return Err("issuer and audience must not be empty".into());
        }
        let algorithms = settings.algorithms();
        if algorithms.is_empty() || !algorithms.iter().all(|named| ALGORITHMS.contains(named)) {
            return Err(format!("algorithms must be some of {ALGORITHMS:?}"));
        }
        if settings.key_refresh < Duration::from_secs(1) || settings.key_refresh > MAX_KEY_AGE {
            return Err("key_refresh must be between 1s and 24h".into());
        }
        check_timeout(settings.timeout)?;
        signatures::install();
        let client = Client::new(ca.as_deref(), base)?;
        if settings.console.is_some() && settings.jwks_url.is_some() {
            return Err("console needs discovery, so it cannot be used with jwks_url".into());
        }
        let console = settings.console.clone();
        let console = console.map(|console| RelyingParty::new(console, base, client.clone()));
        let console = console.transpose()?;
        let keys = KeySet::new(&settings, client, earlier.map(|earlier| &*earlier.keys))?.into();
        let source = Source::Token { issuer: issuer.clone(), audience: audience.clone() };
        Ok(Self { settings, source, keys, console })
    }

    /// Verifies an access token, and reads its user.
    pub(super) async fn verify(&self, token: &str) -> Result<Identity, Failure> {
        let claims = self.verified_claims(token, &self.settings.audience).await?;
        self.identify(&claims, None).map_err(Failure::Invalid)
    }

    pub(super) async fn endpoints(&self) -> Result<Endpoints, String> {
        self.keys.endpoints().await
    }

    /// Checks a token's algorithm, signature, issuer, audience and times, and returns its claims.
    pub(super) async fn verified_claims(
        &self,
        token: &str,
        audience: &str,
    ) -> Result<Value, Failure> {
        let header = decode_header(token)
            .map_err(|_| Failure::Invalid("the token is not a signed JWT".into()))?;
        if !self.settings.algorithms().contains(&header.alg) {
            let reason = format!("the token's algorithm {:?} is not allowed", header.alg);
            return Err(Failure::Invalid(reason));
        }
        let key = self.keys.find(&header).await?;
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[audience]);
        (validation.validate_nbf, validation.leeway) = (true, CLOCK_SKEW_SECONDS);
        let token = decode::<Value>(token, &key, &validation);
        token.map(|token| token.claims).map_err(|error| Failure::Invalid(explain(error.kind())))
    }

    /// Reads the user from verified claims. A `roles_claim` overrides the one in the settings.
    pub(super) fn identify(
        &self,
        claims: &Value,
        roles_claim: Option<&str>,
    ) -> Result<Identity, String> {
        // The expiry has no leeway, because the connection would be closed at once.
        let expires = claims["exp"].as_f64().unwrap_or_default() as u64;
        if expires <= get_current_timestamp() {
            return Err(EXPIRED.into());
        }
        // Such a token is valid only with proof of the client's key (RFC 9449, section 7.2).
        if claims.get("cnf").is_some() {
            return Err("the token is bound to a key, and only bearer tokens are accepted".into());
        }
        let user_claim = self.settings.user_claim.as_deref().unwrap_or("sub");
        let name = claim(claims, user_claim).as_str().filter(|name| {
            (1..=MAX_NAME_SIZE).contains(&name.len()) && !name.contains(char::is_control)
        });
        let name = name.ok_or_else(|| format!("the token has no user name in {user_claim:?}"))?;
        let roles_claim = roles_claim.or(self.settings.roles_claim.as_deref()).unwrap_or("roles");
        let values: Vec<_> = match claim(claims, roles_claim) {
            Value::Array(values) => values.iter().filter_map(Value::as_str).collect(),
            // Only scopes are separated by spaces (RFC 8693, section 4.2). A group's name may
            // contain one.
            Value::String(scopes) if matches!(roles_claim, "scope" | "scp") => {
                scopes.split(' ').collect()
            }
            other => other.as_str().into_iter().collect(),
        };
        let groups = self.settings.roles.keys().filter(|group| values.contains(&group.as_str()));
        let (source, groups) = (self.source.clone(), groups.cloned().collect());
        Ok(Identity { source, name: name.into(), groups, expires: Some(expires) })
    }
}

impl OidcSettings {
    fn algorithms(&self) -> &[Algorithm] {
        self.algorithms.as_deref().unwrap_or(&ALGORITHMS)
    }
}

/// Returns the claim of this name, or else the nested one that it gives the path of.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |outer, key| &outer[key]))
}

fn explain(error: &ErrorKind) -> String {
    match error {
        ErrorKind::InvalidSignature => "the token's signature is wrong".into(),
        ErrorKind::ExpiredSignature => EXPIRED.into(),
        ErrorKind::ImmatureSignature => "the token is not valid yet".into(),
        ErrorKind::InvalidIssuer => "the token is from another issuer".into(),
        ErrorKind::InvalidAudience => "the token is for another audience".into(),
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
            format!("the token has no valid {name:?} claim")
        }
        _ => "the token is malformed".into(),
    }
}

fn default_key_refresh() -> Duration {
    Duration::from_secs(5 * 60)
}
