//! One client's login, in as many steps as its mechanism takes. rsasl speaks the mechanisms.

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

/// Judges each [`LoginRequest`] of one connection.
pub struct SaslExchange {
    gate: Arc<Authenticator>,
    visitor: PeerInfo,
    offer: Vec<&'static str>,
    exchange: Option<Exchange>,
    /// Set once it is admitted.
    pub user: Option<Arc<User>>,
}

struct Exchange {
    mechanism: &'static str,
    session: Session<Claim>,
    claimant: Arc<Mutex<Option<Claimant>>>,
}

/// The name that a SCRAM client gave, and the user whose hash it is checked against.
type Claimant = (String, Option<Arc<User>>);

/// What a client has said, once its mechanism is through.
struct Claim {
    user: String,
    password: String,
    act_as: String,
}

/// Answers rsasl's questions.
struct Clerk {
    gate: Arc<Authenticator>,
    claimant: Arc<Mutex<Option<Claimant>>>,
}

impl SaslExchange {
    pub fn new(gate: Arc<Authenticator>, visitor: PeerInfo) -> Self {
        // Clients take the strongest that is offered, so only what can succeed is.
        let has_users = gate.has_users();
        let offer = [
            ("EXTERNAL", has_users && gate.certified(&visitor).is_some()),
            (SCRAM, has_users),
            ("PLAIN", true),
            (ANONYMOUS, !has_users || gate.admit(&visitor).is_ok()),
        ];
        let offer = offer.into_iter().filter_map(|(name, can)| can.then_some(name)).collect();
        Self { gate, visitor, offer, exchange: None, user: None }
    }

    /// The SASL mechanisms, best first.
    pub fn offer(&self) -> &[&'static str] {
        &self.offer
    }

    pub async fn authenticate(&mut self, attempt: LoginRequest) -> LoginResult {
        let verdict = match attempt {
            LoginRequest::Unnamed => self.admit_unnamed(),
            LoginRequest::Password { user, readings } => {
                let user = self.gate.log_in_with_any(&self.visitor, &user, readings).await;
                user.map(|user| self.admit(user, Vec::new()))
            }
            LoginRequest::Sasl { mechanism, response } => self.begin(&mechanism, response).await,
            LoginRequest::Response(response) => self.step(&response).await,
        };
        verdict.unwrap_or_else(LoginResult::Denied)
    }

    async fn begin(
        &mut self,
        name: &str,
        response: Option<Vec<u8>>,
    ) -> Result<LoginResult, Refusal> {
        let Some(&mechanism) = self.offer.iter().find(|offered| **offered == name) else {
            let offer = self.offer.join(", ");
            return Err(denied(format!("a login is needed, with one of SASL {offer}")));
        };
        if mechanism == ANONYMOUS {
            return self.admit_unnamed();
        }
        self.exchange = Some(Exchange::new(mechanism, Arc::clone(&self.gate)));
        match response {
            Some(response) => self.step(&response).await,
            // Not every client can answer a challenge for this one.
            None if mechanism == "EXTERNAL" => self.step(&[]).await,
            None => Ok(LoginResult::Challenge(Vec::new())),
        }
    }

    async fn step(&mut self, response: &[u8]) -> Result<LoginResult, Refusal> {
        if let Some(anyone) = self.gate.anyone() {
            // Only PLAIN was offered. rsasl would refuse an empty password, which here is fine.
            let is_plain = response.split(|byte| *byte == 0).count() == 3;
            let malformed = || denied("the SASL PLAIN response is malformed");
            return is_plain.then(|| self.admit(anyone, Vec::new())).ok_or_else(malformed);
        }
        self.visitor.check_tls()?;
        let Self { gate, visitor, exchange, .. } = self;
        let exchange = exchange.as_mut().ok_or_else(|| denied("no SASL exchange is under way"))?;
        let (mut reply, claimant) = (Vec::new(), exchange.claimant.lock().clone());
        let (user, claim) = if let Some((name, user)) = claimant {
            let check = || user.zip(exchange.step(response, &mut reply).ok().flatten());
            match gate.penalties.attempt(visitor.address, &name, check).await {
                Ok(proven) => proven,
                Err(suspect) => return Err(gate.refuse(visitor, &name, suspect).await),
            }
        } else {
            let Some(claim) = exchange.step(response, &mut reply)? else {
                return Ok(LoginResult::Challenge(reply));
            };
            let user = match exchange.mechanism {
                "PLAIN" => gate.log_in(visitor, &claim.user, &claim.password).await?,
                _ => gate.certified(visitor).ok_or_else(|| denied("the user has been removed"))?,
            };
            (user, claim)
        };
        if !claim.act_as.is_empty() && user.name().is_none_or(|name| **name != claim.act_as) {
            return Err(denied("a user may not act as another"));
        }
        Ok(self.admit(user, reply))
    }

    fn admit_unnamed(&mut self) -> Result<LoginResult, Refusal> {
        self.gate.admit(&self.visitor).map(|user| self.admit(user, Vec::new()))
    }

    fn admit(&mut self, user: Arc<User>, proof: Vec<u8>) -> LoginResult {
        self.user = Some(user);
        LoginResult::Admitted(proof)
    }
}

impl Exchange {
    fn new(mechanism: &'static str, gate: Arc<Authenticator>) -> Self {
        let claimant = Arc::default();
        let config = SASLConfig::builder()
            .with_registry(Registry::with_mechanisms(&MECHANISMS))
            .with_callback(Clerk { gate, claimant: Arc::clone(&claimant) });
        let name = Mechname::parse(mechanism.as_bytes()).expect("we offered it");
        let session = config.and_then(|config| SASLServer::new(config).start_suggested(name));
        Self { mechanism, session: session.expect("it is in the registry"), claimant }
    }

    fn step(&mut self, response: &[u8], reply: &mut Vec<u8>) -> Result<Option<Claim>, Refusal> {
        // rsasl's own errors may quote the response.
        let malformed = || denied(format!("the SASL {} response is malformed", self.mechanism));
        let is_first = self.claimant.lock().is_none();
        if self.mechanism == SCRAM && !has_whole_attributes(response, is_first) {
            return Err(malformed());
        }
        self.session.step(Some(response), reply).map_err(|_| malformed())?;
        Ok(self.session.validation())
    }
}

/// rsasl 2.3 panics on a SCRAM attribute that is shorter than a name and its `=`.
fn has_whole_attributes(message: &[u8], is_first: bool) -> bool {
    let is_optional =
        |index, part: &[u8]| is_first && (index == 0 || index == 1 && part.is_empty());
    let mut parts = message.split(|byte| *byte == b',').enumerate();
    parts.all(|(index, part)| part.len() >= 2 || is_optional(index, part))
}

fn denied(reason: impl Into<String>) -> Refusal {
    Condition::Forbidden.because(reason)
}

impl Validation for Claim {
    type Value = Self;
}

impl SessionCallback for Clerk {
    fn callback(
        &self,
        _: &SessionData,
        context: &Context<'_>,
        request: &mut Request<'_>,
    ) -> Result<(), SessionError> {
        if request.is::<ScramStoredPassword<'_>>()
            && let Some(name) = context.get_ref::<AuthId>()
        {
            let (user, hash) = self.gate.look_up(name);
            *self.claimant.lock() = Some((name.into(), user));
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
        validate.finalize::<Claim>(Claim {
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
            let mut exchange = Exchange::new(SCRAM, Authenticator::new(None, false).unwrap().into());
            if exchange.step(first.as_bytes(), &mut Vec::new()).is_ok() {
                let claim = exchange.step(last.as_bytes(), &mut Vec::new());
                prop_assert!(!matches!(claim, Ok(Some(_))));
            }
        }
    }
}
