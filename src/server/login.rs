//! Where a connection's login meets the gate.

use ferrymq_jms::{LoginRequest, LoginResult};

use super::seats::Seat;
use ferrymq_auth::SaslExchange;
use ferrymq_router::ClientSession;

pub(super) struct Login<'a> {
    /// Missing for a client that is barred, and is let in only as far as to be told why.
    pub(super) interview: Option<SaslExchange>,
    pub(super) seat: Option<&'a mut Seat>,
}

impl Login<'_> {
    pub(super) fn offer(&self) -> &[&'static str] {
        self.interview.as_ref().map_or(&["ANONYMOUS"], SaslExchange::offer)
    }

    pub(super) async fn authenticate(
        &mut self,
        attempt: LoginRequest,
        client: &mut ClientSession,
    ) -> LoginResult {
        let Some(interview) = &mut self.interview else { return LoginResult::Admitted(Vec::new()) };
        let verdict = interview.authenticate(attempt).await;
        if let Some(user) = interview.user.take() {
            client.log_in(user);
            self.seat.iter_mut().for_each(|seat| seat.note_login());
        }
        verdict
    }
}
