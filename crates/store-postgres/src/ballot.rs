//! The session that takes and holds the lock.
//!
//! It sends only short requests with short answers. However its broker stops, it is therefore left
//! idle, which is the one state in which the server can time it out.
//!
//! Advisory locks here are numbered by the table, so each schema has an election of its own.

use std::time::{Duration, Instant};

use tokio_postgres::types::Type;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::session::Session;
use super::{Fault, schema};
use ferrymq_store::{BrokerAddress, Error};

/// After this much silence, each side gives the other up.
const SILENCE: Duration = Duration::from_secs(8);

const REGISTER_EVERY: Duration = Duration::from_secs(60);

/// The most that stopping waits for a database that does not answer.
const RESIGN_WAIT: Duration = Duration::from_secs(1);

const TRY_LOCK: &str = "SELECT FROM ferrymq_store WHERE pg_try_advisory_lock(tableoid::int4, 1)";

/// Marks a session as one that the next broker must end.
const ENLIST: &str = "SELECT pg_advisory_lock_shared(tableoid::int4, 2) FROM ferrymq_store";

/// A broker that froze in the middle of a write would hold the epoch's row for ever.
const END_PREDECESSOR: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE (locktype, classid, objid, objsubid) = ('advisory', 'ferrymq_store'::regclass, 2, 2)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// Waits for any write that has passed the old epoch's check, so that recovery sees its outcome.
const NEXT_EPOCH: &str = "
    UPDATE ferrymq_store SET epoch = before.epoch + 1, resigned = false FROM ferrymq_store before
    RETURNING ferrymq_store.epoch, before.resigned";

const REGISTER: &str = "
    WITH forgotten AS (
        DELETE FROM ferrymq_brokers WHERE seen < now() - interval '1 day' AND (host, port) <> ($1, $2))
    INSERT INTO ferrymq_brokers VALUES ($1, $2, now())
    ON CONFLICT (host, port) DO UPDATE SET seen = now()";

/// Brokers that are down are listed too: Qpid JMS forgets any that the list leaves out, and one of
/// them may be the next to take over.
const CONFIRM: &str = "
    SELECT host, port, current_setting('fsync')::bool
    FROM ferrymq_store LEFT JOIN ferrymq_brokers ON seen > now() - interval '1 day'
    WHERE epoch = $1 ORDER BY seen DESC LIMIT 16";

pub(super) struct LeaderLock {
    pub(super) session: Session,
    contact: Option<BrokerAddress>,
    registered: Option<Instant>,
    /// Whether the server had `fsync` on when it was last asked. No session can pin that setting.
    had_fsync: bool,
}

impl LeaderLock {
    pub(super) fn new(mut session: Session, contact: Option<BrokerAddress>) -> Result<Self, Error> {
        schema::create(&session)?;
        // No commit of this session need wait: a term's first write is durable before any client
        // is served, and with it all that came before.
        let millis = SILENCE.as_millis();
        session.run(&format!(
            "SET idle_session_timeout = {millis}; SET statement_timeout = {millis};
             SET synchronous_commit = off"
        ))?;
        session.waiter.patience = SILENCE;
        Ok(Self { session, contact, registered: None, had_fsync: true })
    }

    pub(super) fn try_lock(&mut self) -> Result<bool, Error> {
        self.register()?;
        self.session.finds(TRY_LOCK)
    }

    /// With the lock held, shuts the last broker out. Gives the new epoch, and whether that broker
    /// had resigned.
    pub(super) fn fence(&self) -> Result<(i64, bool), Error> {
        self.session.run(END_PREDECESSOR)?;
        let rows = self.session.ask(NEXT_EPOCH, &[])?;
        let row = rows.first().ok_or_else(|| self.session.error(Fault::Deposed))?;
        Ok((row.get(0), row.get(1)))
    }

    /// A session for the holder's other work.
    pub(super) fn enlist(&self, abandoned: CancellationToken) -> Result<Session, Error> {
        let session = self.session.sibling(abandoned)?;
        session.run(ENLIST)?;
        Ok(session)
    }

    /// Proves that the lock is still held, and gives the other brokers.
    pub(super) fn confirm(&mut self, epoch: i64) -> Result<Vec<BrokerAddress>, Error> {
        self.register()?;
        let rows = self.session.ask(CONFIRM, &[(&epoch, Type::INT8)])?;
        let has_fsync = rows.first().ok_or_else(|| self.session.error(Fault::Deposed))?.get(2);
        if std::mem::replace(&mut self.had_fsync, has_fsync) && !has_fsync {
            warn!("{} has fsync off, so a power cut there can lose messages", self.session.name());
        }
        let contacts = rows.iter().filter_map(|row| {
            Some((row.get::<_, Option<String>>(0)?, row.get::<_, i32>(1).try_into().ok()?))
        });
        Ok(contacts.filter(|contact| Some(contact) != self.contact.as_ref()).collect())
    }

    /// Tells the next broker that it need not wait for any lease to lapse.
    pub(super) fn resign(mut self, epoch: i64) {
        self.session.waiter.abandoned = CancellationToken::new();
        self.session.waiter.patience = RESIGN_WAIT;
        // If this is lost, it waits.
        let resign = "UPDATE ferrymq_store SET resigned = true WHERE epoch = $1";
        let _ = self.session.ask(resign, &[(&epoch, Type::INT8)]);
    }

    fn register(&mut self) -> Result<(), Error> {
        if let Some((host, port)) = &self.contact
            && self.registered.is_none_or(|at| at.elapsed() >= REGISTER_EVERY)
        {
            self.session.ask(REGISTER, &[(host, Type::TEXT), (&i32::from(*port), Type::INT4)])?;
            self.registered = Some(Instant::now());
        }
        Ok(())
    }
}
