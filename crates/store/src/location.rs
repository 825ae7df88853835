//! The interface through which the offline tools read a journal or create a new one.

use std::fmt::Display;
use std::path::Path;

use crate::{Error, Storage};

/// The guard and the empty storage of a journal that is being created.
pub type NewJournal = (Box<dyn PendingJournal>, Box<dyn Storage>);

/// A place that can hold a journal, such as a data directory or a database.
pub trait JournalLocation: Display {
    /// Opens a read-only view of the segments at one moment, even while a broker is running.
    /// Returns `None` if the location has never been set up for a journal.
    fn snapshot(&self) -> Result<Option<Box<dyn Storage>>, Error>;

    /// Begins a new journal. Fails if the location is in use or is not empty.
    fn begin_new(&self) -> Result<NewJournal, Error>;

    /// Returns the path, if the location is a local directory.
    fn directory(&self) -> Option<&Path> {
        None
    }
}

/// A guard for a journal that a tool is still filling. No broker can use the journal meanwhile,
/// and dropping the guard without a commit removes it.
pub trait PendingJournal {
    /// Makes the journal available to brokers.
    fn commit(self: Box<Self>) -> Result<(), Error>;
}
