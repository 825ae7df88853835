//! The server side of one client's login, over as many steps as its mechanism needs. The rsasl
//! crate implements the SASL mechanisms.

use std::sync::Arc;

use ferrymq_jms::{Condition, LoginRequest, LoginResult, Refusal};
use parking_lot::Mutex;
use rsasl::callback::{Context, Request, SessionCallback, SessionData};
use rsasl::mechanisms::external::EXTERNAL;
use rsasl::mechanisms::plain::PLAIN;
use rsasl::mechanisms::scram::SCRAM_SHA256;
use rsasl::mechanisms::scram::properties::ScramStoredPassword;
use rsasl::prelude::{
    Mechanism, Mechname, Registry, SASLConfig, SASLServer, Session, SessionError,
};
use rsasl::property::{AuthId, AuthzId, Password};
use rsasl::validate::{Validate, Validation, ValidationError};

use super::{Authenticator, PasswordHash, PeerInfo, User};

const SCRAM: &str = "SCRAM-SHA-256";
const ANONYMOUS: &str = "ANONYMOUS";
static MECHANISMS: [Mechanism; 3] = [EXTERNAL, SCRAM_SHA256, PLAIN];

/// Answers each [`LoginRequest`] of one connection.
pub struct SaslExchange {
    authenticator: Arc<Authenticator>,
    peer: PeerInfo,
    mechanisms: Vec<&'static str>,
    exchange: Option<MechanismSession>,
    /// The authenticated user, which is set once the login has succeeded.
    pub user: Option<Arc<User>>,
}

/// The state of the mechanism that the client chose.
struct MechanismSession {
    mechanism: &'static str,
    session: Session<ClientCredentials>,
    scram_identity: Arc<Mutex<Option<ScramIdentity>>>,
}

/// The name that a SCRAM client gave, and the user whose hash it is checked against.
type ScramIdentity = (String, Option<Arc<User>>);

/// The credentials that a client presented, available once its mechanism has finished.
struct ClientCredentials {
    user: String,
    password: String,
    act_as: String,
}

/// Gives rsasl the stored SCRAM keys, and collects the client's credentials from it.
struct Callback {
    authenticator: Arc<Authenticator>,
    scram_identity: Arc<Mutex<Option<ScramIdentity>>>,
}

impl SaslExchange {
    /// Starts a login for the client that `peer` describes.
    pub fn new(authenticator: Arc<Authenticator>, peer: PeerInfo) -> Self {
        // Clients choose the strongest mechanism on offer, so only those that can succeed are
        // offered.
        let has_users = authenticator.has_users();
        let mechanisms = [
            ("EXTERNAL", has_users && authenticator.certificate_user(&peer).is_some()),
            // A provider needs the password itself, which SCRAM does not send.
            (SCRAM, has_users && !authenticator.has_provider()),
            ("PLAIN", true),
            (ANONYMOUS, !has_users || authenticator.admit(&peer).is_ok()),
        ];
        let mechanisms =
            mechanisms.into_iter().filter_map(|(name, can)| can.then_some(name)).collect();
        Self { authenticator, peer, mechanisms, exchange: None, user: None }
    }

    /// Returns the SASL mechanisms to offer, best first.
    pub fn mechanisms(&self) -> &[&'static str] {
        &self.mechanisms
    }

    /// Processes one step of the login, and returns a challenge or the result.
    pub async fn authenticate(&mut self, attempt: LoginRequest) -> LoginResult {
        let is_anonymous = match &attempt {
            LoginRequest::Sasl { mechanism, .. } => mechanism == ANONYMOUS,
            other => matches!(other, LoginRequest::Anonymous),
        };
        // Where anyone may connect, a check for each login would only slow it down. A client that is
        // admitted just after the first user was added is disconnected like all the others.
        match is_anonymous && !self.authenticator.has_users() {
            true => self.authenticator.refresh_if_stale().await,
            false => self.authenticator.refresh().await,
        }
        let result = match attempt {
            LoginRequest::Anonymous => self.admit_unnamed(),
            LoginRequest::Password { user, readings } => {
                let user =
                    self.authenticator.log_in_with_candidates(&self.peer, &user, readings).await;
                user.map(|user| self.admit(user, Vec::new()))
            }
            LoginRequest::Sasl { mechanism, response } => self.begin(&mechanism, response).await,
            LoginRequest::Response(response) => self.step(&response).await,
        };
        result.unwrap_or_else(LoginResult::Denied)
    }

    async fn begin(
        &mut self,
        name: &str,
        response: Option<Vec<u8>>,
    ) -> Result<LoginResult, Refusal> {
        let Some(&mechanism) = self.mechanisms.iter().find(|offered| **offered == name) else {
            let mechanisms = self.mechanisms.join(", ");
            return Err(denied(format!("a login is needed, with one of SASL {mechanisms}")));
        };
        if mechanism == ANONYMOUS {
            return self.admit_unnamed();
        }
        self.exchange = Some(MechanismSession::new(mechanism, Arc::clone(&self.authenticator)));
        match response {
            Some(response) => self.step(&response).await,
            // Not every client can answer a challenge for EXTERNAL.
            None if mechanism == "EXTERNAL" => self.step(&[]).await,
            None => Ok(LoginResult::Challenge(Vec::new())),
        }
    }

    async fn step(&mut self, response: &[u8]) -> Result<LoginResult, Refusal> {
        if let Some(anyone) = self.authenticator.anyone() {
            // With no users, only PLAIN gets here. It bypasses rsasl, which would refuse an empty
            // password.
            let is_plain = response.split(|byte| *byte == 0).count() == 3;
            let malformed = || denied("the SASL PLAIN response is malformed");
            return is_plain.then(|| self.admit(anyone, Vec::new())).ok_or_else(malformed);
        }
        self.peer.check_tls()?;
        let Self { authenticator, peer, exchange, .. } = self;
        let exchange = exchange.as_mut().ok_or_else(|| denied("no SASL exchange is under way"))?;
        let (mut reply, scram_identity) = (Vec::new(), exchange.scram_identity.lock().clone());
        let (user, credentials) = if let Some((name, user)) = scram_identity {
            let check = || user.zip(exchange.step(response, &mut reply).ok().flatten());
            match authenticator.throttle.attempt(peer.address, &name, check).await {
                Ok(proven) => proven,
                Err(failure) => return Err(authenticator.refuse(peer, &name, failure).await),
            }
        } else {
            let Some(credentials) = exchange.step(response, &mut reply)? else {
                return Ok(LoginResult::Challenge(reply));
            };
            let user = match exchange.mechanism {
                "PLAIN" => {
                    authenticator.log_in(peer, &credentials.user, &credentials.password).await?
                }
                _ => authenticator
                    .certificate_user(peer)
                    .ok_or_else(|| denied("the user has been removed"))?,
            };
            (user, credentials)
        };
        if !credentials.act_as.is_empty()
            && user.name().is_none_or(|name| **name != credentials.act_as)
        {
            return Err(denied("a user may not act as another"));
        }
        Ok(self.admit(user, reply))
    }

    fn admit_unnamed(&mut self) -> Result<LoginResult, Refusal> {
        self.authenticator.admit(&self.peer).map(|user| self.admit(user, Vec::new()))
    }

    fn admit(&mut self, user: Arc<User>, proof: Vec<u8>) -> LoginResult {
        self.user = Some(user);
        LoginResult::Admitted(proof)
    }
}

impl MechanismSession {
    fn new(mechanism: &'static str, authenticator: Arc<Authenticator>) -> Self {
        let scram_identity = Arc::default();
        let config = SASLConfig::builder()
            .with_registry(Registry::with_mechanisms(&MECHANISMS))
            .with_callback(Callback { authenticator, scram_identity: Arc::clone(&scram_identity) });
        let name =
            Mechname::parse(mechanism.as_bytes()).expect("an offered mechanism has a valid name");
        let session = config.and_then(|config| SASLServer::new(config).start_suggested(name));
        Self {
            mechanism,
            session: session.expect("an offered mechanism is in the registry"),
            scram_identity,
        }
    }

    fn step(
        &mut self,
        response: &[u8],
        reply: &mut Vec<u8>,
    ) -> Result<Option<ClientCredentials>, Refusal> {
        // rsasl's errors are not passed on, because they may quote the response.
        let malformed = || denied(format!("the SASL {} response is malformed", self.mechanism));
        let is_first = self.scram_identity.lock().is_none();
        if self.mechanism == SCRAM && !has_whole_attributes(response, is_first) {
            return Err(malformed());
        }
        self.session.step(Some(response), reply).map_err(|_| malformed())?;
        Ok(self.session.validation())
    }
}

/// Returns whether every SCRAM attribute has at least a name and its `=`. rsasl 2.3 panics on a
/// shorter one.
fn has_whole_attributes(message: &[u8], is_first: bool) -> bool {
    let is_optional =
        |index, part: &[u8]| is_first && (index == 0 || index == 1 && part.is_empty());
    let mut parts = message.split(|byte| *byte == b',').enumerate();
    parts.all(|(index, part)| part.len() >= 2 || is_optional(index, part))
}

fn denied(reason: impl Into<String>) -> Refusal {
    Condition::Forbidden.because(reason)
}

impl Validation for ClientCredentials {
    type Value = Self;
}

impl SessionCallback for Callback {
    fn callback(
        &self,
        _: &SessionData,
        context: &Context<'_>,
        request: &mut Request<'_>,
    ) -> Result<(), SessionError> {
        if request.is::<ScramStoredPassword<'_>>()
            && let Some(name) = context.get_ref::<AuthId>()
        {
            let (user, hash) = self.authenticator.look_up(name);
            *self.scram_identity.lock() = Some((name.into(), user));
            let PasswordHash { iterations, salt, stored_key, server_key } = &hash;
            let stored = ScramStoredPassword::new(iterations.get(), salt, stored_key, server_key);
            request.satisfy::<ScramStoredPassword<'_>>(&stored)?;
        }
        Ok(())
    }

    fn validate(
        &self,
        _: &SessionData,
        context: &Context<'_>,
        validate: &mut Validate<'_>,
    ) -> Result<(), ValidationError> {
        let password = context.get_ref::<Password>().unwrap_or_default();
        validate.finalize::<ClientCredentials>(ClientCredentials {
            user: context.get_ref::<AuthId>().unwrap_or_default().into(),
            password: String::from_utf8_lossy(password).into(),
            act_as: context.get_ref::<AuthzId>().unwrap_or_default().into(),
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default()
        })]

        #[test]
        fn no_scram_message_panics_or_proves_anything(
            first in "(n,,n=a,r=b)|([npy=]{0,3},[a=]{0,3}(,[nrm]?=?[a=]{0,2}){0,4})",
            last in "(c=biws,)?([crpm]?=?[A=]{0,48},?){0,4}",
        ) {
            let mut exchange = MechanismSession::new(SCRAM, Authenticator::new(None, false).unwrap().into());
            if exchange.step(first.as_bytes(), &mut Vec::new()).is_ok() {
                let credentials = exchange.step(last.as_bytes(), &mut Vec::new());
                prop_assert!(!matches!(credentials, Ok(Some(_))));
            }
        }
    }
}
