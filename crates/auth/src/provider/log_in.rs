//! The part of the [`Authenticator`] that passes a login to a provider.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferrymq_jms::{Condition, Refusal};
use tracing::{debug, warn};
use url::Url;

use super::single_sign_on::{Attempt, new_ticket};
use super::{Directory, Failure, Identity, SignOnRequest, SignOnResponse};
use crate::{Authenticator, PeerInfo, User};

impl Authenticator {
    /// Returns whether the users file names an OIDC issuer or an LDAP directory.
    pub fn has_provider(&self) -> bool {
        let providers = &self.file.contents().loaded().providers;
        providers.issuer.is_some() || providers.directory.is_some()
    }

    /// Returns whether the users file names an OIDC issuer.
    pub fn accepts_tokens(&self) -> bool {
        self.file.contents().loaded().providers.issuer.is_some()
    }

    /// Logs in the user whom a token names. A refusal has the condition `TimedOut` if the issuer's
    /// keys could not be fetched.
    pub async fn log_in_with_token(
        &self,
        peer: &PeerInfo,
        token: &str,
    ) -> Result<Arc<User>, Refusal> {
        peer.check_tls()?;
        let issuer = self.file.contents().loaded().providers.issuer.clone();
        let issuer =
            issuer.ok_or_else(|| Condition::Forbidden.because("tokens are not accepted"))?;
        self.finish_oidc_login(peer, issuer.verify(token).await).await
    }

    /// Returns the URL at which a browser that asked for `host` must begin a single sign-on, or
    /// `None` if single sign-on is not set up. The URL is that of the console, and ends with `/`.
    pub fn sign_on_url(&self, host: &str) -> Option<Url> {
        let issuer = self.file.contents().loaded().providers.issuer.clone()?;
        Some(issuer.console.as_ref()?.console_url(host).clone())
    }

    /// Begins a single sign-on, after which the issuer sends the browser to `redirect_uri`. With
    /// `forces_login`, the issuer asks for a login even if it knows the browser.
    pub async fn begin_sign_on(
        &self,
        peer: &PeerInfo,
        redirect_uri: &Url,
        forces_login: bool,
    ) -> Result<SignOnRequest, Refusal> {
        peer.check_tls()?;
        let issuer =
            self.file.contents().loaded().providers.issuer.clone().ok_or_else(no_sign_on)?;
        let (console, ticket) = (issuer.console.as_ref().ok_or_else(no_sign_on)?, new_ticket());
        let attempt = Attempt { secret: &self.sign_on_secret, ticket: &ticket, redirect_uri };
        match console.request_url(&issuer, &attempt, forces_login).await {
            Ok(url) => Ok(SignOnRequest { url, ticket }),
            Err(cause) => Err(self.unavailable(peer, "OIDC issuer", &cause)),
        }
    }

    /// Logs in the user of a browser that has returned from the issuer with its `ticket`.
    pub async fn finish_sign_on(
        &self,
        peer: &PeerInfo,
        redirect_uri: &Url,
        ticket: &str,
        response: &SignOnResponse,
    ) -> Result<Arc<User>, Refusal> {
        peer.check_tls()?;
        let issuer =
            self.file.contents().loaded().providers.issuer.clone().ok_or_else(no_sign_on)?;
        let console = issuer.console.as_ref().ok_or_else(no_sign_on)?;
        let attempt = Attempt { secret: &self.sign_on_secret, ticket, redirect_uri };
        let answer = console.identify(&issuer, peer.address, &attempt, response).await;
        self.finish_oidc_login(peer, answer).await
    }

    /// Revokes the users whose token has expired. [`Self::revocation`] then returns.
    pub fn expire_tokens(&self) {
        let file = self.file.contents();
        if file.provider_logins.sweep() {
            file.revocations.notify_one();
        }
    }

    /// Returns the directory, unless `name` is a user of the users file.
    pub(crate) fn directory_for(&self, name: &str) -> Option<Arc<Directory>> {
        let loaded = self.file.contents().loaded();
        loaded.providers.directory.clone().filter(|_| !loaded.users.contains_key(name))
    }

    pub(crate) async fn log_in_by_directory(
        &self,
        directory: &Directory,
        peer: &PeerInfo,
        name: &str,
        passwords: &[String],
    ) -> Result<Arc<User>, Refusal> {
        // The directory ignores case and repeated spaces, so those must not give more guesses. The
        // prefix keeps a success here from clearing the failures of a local user.
        let words: Vec<_> = name.split_whitespace().collect();
        let folded = format!("ldap:{}", words.join(" ").to_lowercase());
        let check_cache = || directory.cached(name, passwords);
        let identity = match self.throttle.attempt(peer.address, &folded, check_cache).await {
            Ok(identity) => identity,
            Err(attempt) => match directory.verify(peer.address, name, passwords).await {
                Ok(identity) => {
                    attempt.mark_succeeded();
                    identity
                }
                Err(Failure::Invalid(reason)) => {
                    debug!(peer = %peer.address, "an LDAP login is not valid: {reason}");
                    return Err(self.refuse(peer, name, attempt).await);
                }
                Err(Failure::Unavailable(cause)) => {
                    return Err(self.unavailable(peer, "LDAP directory", &cause));
                }
            },
        };
        self.admit_identity(peer, identity).await
    }

    async fn finish_oidc_login(
        &self,
        peer: &PeerInfo,
        answer: Result<Identity, Failure>,
    ) -> Result<Arc<User>, Refusal> {
        // A token cannot be guessed, so a failure does not delay the next attempt.
        match answer {
            Ok(identity) => self.admit_identity(peer, identity).await,
            Err(Failure::Invalid(reason)) => Err(self.refuse_because(peer, reason).await),
            Err(Failure::Unavailable(cause)) => Err(self.unavailable(peer, "OIDC issuer", &cause)),
        }
    }

    async fn admit_identity(
        &self,
        peer: &PeerInfo,
        identity: Identity,
    ) -> Result<Arc<User>, Refusal> {
        let file = self.file.contents();
        match file.provider_logins.admit(identity, file) {
            Ok(user) => Ok(user),
            Err(reason) => Err(self.refuse_because(peer, reason).await),
        }
    }

    /// Refuses a login for a reason that the client may know, after the delay for its address.
    async fn refuse_because(&self, peer: &PeerInfo, reason: String) -> Refusal {
        warn!(peer = %peer.address, reason, "a login failed");
        self.failed_logins.fetch_add(1, Ordering::Relaxed);
        self.throttle.delay_address(peer.address).await;
        Condition::Forbidden.because(reason)
    }

    /// Refuses a login that could not be checked. The condition is not `Forbidden`, after which
    /// clients would not try again.
    fn unavailable(&self, peer: &PeerInfo, provider: &str, cause: &str) -> Refusal {
        warn!(peer = %peer.address, cause, "a login failed, because the {provider} is unavailable");
        self.failed_logins.fetch_add(1, Ordering::Relaxed);
        Condition::TimedOut.because(format!("the {provider} is unavailable; try again later"))
    }
}

fn no_sign_on() -> Refusal {
    Condition::NotFound.because("single sign-on is not set up")
}
