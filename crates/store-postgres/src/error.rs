//! The errors of the PostgreSQL store, and which of them are worth a retry.

use std::error::Error;
use std::io;
use std::time::Duration;

/// The SQLSTATE classes for a refused login, a missing database, a missing schema and a missing
/// privilege.
const MISCONFIGURATION_CLASSES: [&str; 4] = ["28", "3D", "3F", "42"];

/// Why a database cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DatabaseError {
    #[error("{}", describe(.0))]
    Driver(#[from] tokio_postgres::Error),
    #[error("cannot start a session: {0}")]
    Start(#[from] io::Error),
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("the broker has stopped using it")]
    Cancelled,
    #[error("another broker has taken over")]
    Fenced,
    #[error("FerryMQ needs PostgreSQL 14 or later")]
    OldServer,
    #[error("its tables have format version {0}, which only a later FerryMQ can read")]
    NewerFormat(i32),
    #[error("cannot upgrade its tables, which needs the right to create a table: {0}")]
    Migration(Box<dyn Error + Send + Sync>),
    #[error(
        "it is behind a connection pooler such as PgBouncer, which would share a broker's locks \
         and settings with other clients; connect to PostgreSQL directly or through a TCP proxy"
    )]
    Pooler,
    #[error("a broker is active on it; stop every broker first")]
    InUse,
    #[error("it has a journal already; name a database or schema that no broker has used")]
    NotEmpty,
}

impl DatabaseError {
    /// Returns the database error inside `error`, if there is one.
    pub(super) fn of(error: &ferrymq_store::Error) -> Option<&Self> {
        match error {
            ferrymq_store::Error::Shared { cause, .. } => cause.downcast_ref(),
            _ => None,
        }
    }

    /// Converts the error of a failed login. PgBouncer refuses most of a URL's `options` with a
    /// message that PostgreSQL itself never uses.
    pub(super) fn from_login(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(refusal) if refusal.message().starts_with("unsupported startup parameter") => {
                Self::Pooler
            }
            _ => Self::Driver(error),
        }
    }

    /// Returns whether the error looks like a misconfiguration, which retrying would not fix.
    pub(super) fn is_misconfiguration(&self) -> bool {
        let Self::Driver(error) = self else {
            return matches!(
                self,
                Self::OldServer | Self::NewerFormat(_) | Self::Migration(_) | Self::Pooler
            );
        };
        match (error.code(), error.source().map(<dyn Error>::downcast_ref::<io::Error>)) {
            (Some(state), _) => {
                MISCONFIGURATION_CLASSES.iter().any(|class| state.code().starts_with(class))
            }
            // rustls reports an untrusted certificate as `InvalidData`.
            (_, Some(Some(error))) => error.kind() == io::ErrorKind::InvalidData,
            _ => !error.is_closed(),
        }
    }
}

/// Describes a driver error with its cause, because the driver's own text names only the kind of
/// error. The server's details are left out, because they may quote a row.
pub(super) fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().into(),
        (_, Some(cause)) => format!("{error}: {cause}"),
        _ => error.to_string(),
    }
}
