//! An issuer's signing keys (RFC 7517), which are fetched when a login needs them, and the
//! endpoints that are discovered with them.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_system::tasks;
use jsonwebtoken::jwk::{Jwk, KeyAlgorithm, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Header};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{debug, warn};
use url::Url;

use super::client::{Client, check_transport};
use super::{Failure, OidcSettings};

/// The least time between two fetches. Any stranger can ask for one, with an unknown key id.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);

/// Keys that the issuer has not confirmed for this long are not used.
pub(super) const MAX_KEY_AGE: Duration = Duration::from_secs(24 * 60 * 60);

/// Fetches one issuer's keys, one fetch at a time, and keeps the last ones that it got.
pub(super) struct KeySet {
    issuer: String,
    location: Location,
    refresh: Duration,
    timeout: Duration,
    client: Client,
    state: watch::Sender<State>,
}

enum Location {
    /// The address of the discovery document, which gives that of the keys.
    Discovery(Url),
    Keys(Url),
}

#[derive(Clone, Default)]
struct State {
    keys: Vec<Key>,
    endpoints: Option<Endpoints>,
    /// When the fetch that got `keys` began.
    fetched_at: Option<Instant>,
    /// When the last fetch that has ended began, and why it failed.
    attempted_at: Option<Instant>,
    error: Option<String>,
    is_fetching: bool,
}

#[derive(Clone)]
struct Key {
    id: Option<String>,
    algorithm: Option<KeyAlgorithm>,
    key: DecodingKey,
}

/// The part of the provider's metadata that is needed (OpenID Connect Discovery 1.0, section 3).
#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    jwks_uri: Url,
    // An issuer that logs in no browsers may have anything here.
    #[serde(default)]
    authorization_endpoint: serde_json::Value,
    #[serde(default)]
    token_endpoint: serde_json::Value,
}

/// The issuer's endpoints for the authorization code flow.
#[derive(Clone)]
pub(super) struct Endpoints {
    pub(super) authorization: Url,
    pub(super) token: Url,
}

#[derive(Deserialize)]
struct Document {
    keys: Vec<serde_json::Value>,
}

impl KeySet {
    /// Creates the set. It starts with the keys of `earlier`, so that an edit of the users file does
    /// not lose them while the issuer is down.
    pub(super) fn new(
        settings: &OidcSettings,
        client: Client,
        earlier: Option<&Self>,
    ) -> Result<Self, String> {
        let issuer = settings.issuer.clone();
        let location = match &settings.jwks_url {
            Some(url) => Location::Keys(url.clone()),
            None => {
                let base = issuer.trim_end_matches('/');
                let url = format!("{base}/.well-known/openid-configuration").parse();
                Location::Discovery(url.map_err(|error| format!("the issuer is no URL: {error}"))?)
            }
        };
        check_transport(location.url(), true)?;
        let earlier = earlier.filter(|earlier| earlier.location.url() == location.url());
        let state = earlier.map(|earlier| earlier.state.borrow().clone()).unwrap_or_default();
        let state = watch::Sender::new(State { is_fetching: false, ..state });
        let (refresh, timeout) = (settings.key_refresh, settings.timeout);
        Ok(Self { issuer, location, refresh, timeout, client, state })
    }

    /// Returns the key that a token's header names. The keys are fetched again if they are old, or
    /// if the issuer may have added that key since.
    pub(super) async fn find(self: &Arc<Self>, header: &Header) -> Result<DecodingKey, Failure> {
        let (fresh, stale) = {
            let state = self.state.borrow();
            let stale = state.error.as_ref().and_then(|_| state.find(header, MAX_KEY_AGE));
            (state.find(header, self.refresh), stale)
        };
        if let Some(key) = fresh {
            return Ok(key);
        }
        if let Some(key) = stale {
            // The last fetch failed, so this login does not wait for the next.
            self.start_fetch();
            return Ok(key);
        }
        let has_ended = timeout(MIN_FETCH_INTERVAL + self.timeout, self.fetch_anew()).await.is_ok();
        let state = self.state.borrow();
        state.find(header, MAX_KEY_AGE).ok_or_else(|| match &state.error {
            Some(error) => Failure::Unavailable(error.clone()),
            None if has_ended => Failure::Invalid("the issuer has no key for the token".into()),
            None => Failure::Unavailable(self.no_answer()),
        })
    }

    /// Returns the endpoints, which are discovered again if they are old or the last fetch failed.
    pub(super) async fn endpoints(self: &Arc<Self>) -> Result<Endpoints, String> {
        let is_fresh = |state: &State| {
            state.error.is_none() && state.fetched_at.is_some_and(|at| at.elapsed() < self.refresh)
        };
        if !is_fresh(&self.state.borrow()) {
            let fetch = timeout(MIN_FETCH_INTERVAL + self.timeout, self.fetch_anew());
            fetch.await.map_err(|_| self.no_answer())?;
        }
        let state = self.state.borrow();
        let url = self.location.url();
        let missing = || format!("{url} has no https:// authorization_endpoint and token_endpoint");
        state.error.clone().map_or_else(|| state.endpoints.clone().ok_or_else(missing), Err)
    }

    /// Returns once a fetch that began after this call has ended.
    async fn fetch_anew(self: &Arc<Self>) {
        let (asked_at, mut state) = (Instant::now(), self.state.subscribe());
        while state.borrow_and_update().attempted_at < Some(asked_at) {
            self.start_fetch();
            let _ = state.changed().await;
        }
    }

    /// Starts a fetch unless one is running. It has a task of its own, because it goes on if the
    /// client that needed it disconnects.
    fn start_fetch(self: &Arc<Self>) {
        let (mut was_fetching, mut last) = (false, None);
        self.state.send_if_modified(|state| {
            (was_fetching, last) = (state.is_fetching, state.attempted_at);
            state.is_fetching = true;
            false
        });
        if was_fetching {
            return;
        }
        let set = Arc::clone(self);
        tasks::spawn(async move {
            if let Some(last) = last {
                sleep_until(last + MIN_FETCH_INTERVAL).await;
            }
            let began_at = Some(Instant::now());
            let fetched = timeout(set.timeout, set.fetch()).await;
            let fetched = fetched.unwrap_or_else(|_| Err(set.no_answer()));
            match &fetched {
                Ok((keys, _)) => debug!(keys = keys.len(), "fetched the OIDC issuer's keys"),
                Err(error) => warn!("cannot fetch the OIDC issuer's keys: {error}"),
            }
            set.state.send_modify(|state| {
                (state.attempted_at, state.is_fetching) = (began_at, false);
                match fetched {
                    Ok(fetched) => {
                        (state.keys, state.endpoints) = fetched;
                        (state.fetched_at, state.error) = (began_at, None);
                    }
                    Err(error) => state.error = Some(error),
                }
            });
        });
    }

    async fn fetch(&self) -> Result<(Vec<Key>, Option<Endpoints>), String> {
        let (url, endpoints) = match &self.location {
            Location::Keys(url) => (url.clone(), None),
            Location::Discovery(url) => {
                let metadata: Metadata = self.client.get_json(url).await?;
                let (found, wanted) = (&metadata.issuer, &self.issuer);
                if found != wanted {
                    return Err(format!("{url} is of the issuer {found:?}, not {wanted:?}"));
                }
                let allows_loopback = url.scheme() == "http";
                check_transport(&metadata.jwks_uri, allows_loopback)?;
                (metadata.jwks_uri.clone(), metadata.endpoints(allows_loopback))
            }
        };
        let Document { keys } = self.client.get_json(&url).await?;
        Ok((keys.into_iter().filter_map(Key::parse).collect(), endpoints))
    }

    fn no_answer(&self) -> String {
        format!("{}: no answer within {:?}", self.location.url(), self.timeout)
    }
}

impl Metadata {
    /// Returns the endpoints, unless one is missing or is not safe to use.
    fn endpoints(&self, allows_loopback: bool) -> Option<Endpoints> {
        let parse = |value: &serde_json::Value| {
            let url = Url::parse(value.as_str()?).ok()?;
            check_transport(&url, allows_loopback).is_ok().then_some(url)
        };
        let authorization = parse(&self.authorization_endpoint)?;
        Some(Endpoints { authorization, token: parse(&self.token_endpoint)? })
    }
}

impl Location {
    fn url(&self) -> &Url {
        let (Self::Discovery(url) | Self::Keys(url)) = self;
        url
    }
}

impl State {
    /// Returns the key for a token, unless the keys are older than `max_age`.
    fn find(&self, header: &Header, max_age: Duration) -> Option<DecodingKey> {
        self.fetched_at.filter(|at| at.elapsed() < max_age)?;
        let mut fitting = self.keys.iter().filter(|key| {
            (header.kid.is_none() || key.id == header.kid)
                && key.key.family() == header.alg.family()
                && key.algorithm.is_none_or(|algorithm| algorithm == header.alg.into())
        });
        // A token must name its key if there are several (OpenID Connect Core 1.0, section 10.1).
        let first = fitting.next().filter(|_| header.kid.is_some() || fitting.next().is_none());
        first.map(|key| key.key.clone())
    }
}

impl Key {
    /// Returns `None` for a key that is not for signatures or is not understood, which does not make
    /// the others unusable (RFC 7517, section 5).
    fn parse(json: serde_json::Value) -> Option<Self> {
        let jwk: Jwk = serde_json::from_value(json).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature)).then_some(Self {
            id: jwk.common.key_id,
            algorithm: jwk.common.key_algorithm,
            key,
        })
    }
}
