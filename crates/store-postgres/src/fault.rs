//! What can go wrong with a database.

use std::error::Error;
use std::io;
use std::time::Duration;

/// The classes of SQLSTATE for a refused login, no such database, no such schema, and no right.
const MISTAKES: [&str; 4] = ["28", "3D", "3F", "42"];

/// Why a database cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("{}", causes(.0))]
    Driver(#[from] tokio_postgres::Error),
    #[error("cannot start a session: {0}")]
    Start(#[from] io::Error),
    #[error("no answer within {0:?}")]
    Silent(Duration),
    #[error("the broker has stopped using it")]
    Abandoned,
    #[error("another broker has taken over")]
    Deposed,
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

impl Fault {
    /// Returns the fault inside `error`, if the error came from the database.
    pub(super) fn of(error: &ferrymq_store::Error) -> Option<&Self> {
        match error {
            ferrymq_store::Error::Shared { cause, .. } => cause.downcast_ref(),
            _ => None,
        }
    }

    /// The fault for a failed login. PgBouncer refuses most of a URL's `options`, and PostgreSQL
    /// itself never does so in these words.
    pub(super) fn from_login(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(refusal) if refusal.message().starts_with("unsupported startup parameter") => {
                Self::Pooler
            }
            _ => Self::Driver(error),
        }
    }

    /// Whether it looks like a mistake in the settings, which no waiting would mend.
    pub(super) fn is_mistake(&self) -> bool {
        let Self::Driver(error) = self else {
            return matches!(
                self,
                Self::OldServer | Self::NewerFormat(_) | Self::Migration(_) | Self::Pooler
            );
        };
        match (error.code(), error.source().map(<dyn Error>::downcast_ref::<io::Error>)) {
            (Some(state), _) => MISTAKES.iter().any(|class| state.code().starts_with(class)),
            // That is how rustls reports a certificate that it does not trust.
            (_, Some(Some(error))) => error.kind() == io::ErrorKind::InvalidData,
            _ => !error.is_closed(),
        }
    }
}

/// The driver's own words name only the kind of error. The server's details may quote a row.
pub(super) fn causes(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().into(),
        (_, Some(cause)) => format!("{error}: {cause}"),
        _ => error.to_string(),
    }
}
