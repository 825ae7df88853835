//! Passes a connection's login requests to the authenticator, and applies the result to its client
//! session.

use ferrymq_auth::SaslExchange;
use ferrymq_jms::{LoginRequest, LoginResult};
use ferrymq_router::ClientSession;

use super::connection_limits::ConnectionPermit;

pub(super) struct LoginHandler<'a> {
    /// `None` for a client that must use TLS and does not. It gets past the login only so that it
    /// can be told why it is refused.
    pub(super) sasl: Option<SaslExchange>,
    pub(super) permit: Option<&'a mut ConnectionPermit>,
}

impl LoginHandler<'_> {
    pub(super) fn mechanisms(&self) -> &[&'static str] {
        self.sasl.as_ref().map_or(&["ANONYMOUS"], SaslExchange::mechanisms)
    }

    pub(super) async fn authenticate(
        &mut self,
        login_request: LoginRequest,
        session: &mut ClientSession,
    ) -> LoginResult {
        let Some(sasl) = &mut self.sasl else { return LoginResult::Admitted(Vec::new()) };
        let result = sasl.authenticate(login_request).await;
        if let Some(user) = sasl.user.take() {
            session.log_in(user);
            self.permit.iter_mut().for_each(|permit| permit.mark_logged_in());
        }
        result
    }
}
