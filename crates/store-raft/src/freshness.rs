//! Tells the backup tools whether a replica's copy of the journal is up to date.
//!
//! A replica that is stopped, cut off or removed has a valid journal that lacks confirmed messages.
//! Nothing in the journal shows that, so a replica that is up to date keeps touching a file.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ferrymq_store::REPLICATION_DIRECTORY;
use ferrymq_system::tasks;
use tokio::sync::watch;

use crate::Error;
use crate::status::Leadership;

const FILE: &str = "current";

const TOUCH_INTERVAL: Duration = Duration::from_millis(500);
const MAX_AGE: Duration = Duration::from_secs(2);

/// Keeps the file recent while the replica is up to date. This never returns.
pub(crate) async fn mark(log_directory: PathBuf, mut leadership: watch::Receiver<Leadership>) {
    loop {
        if matches!(
            *leadership.borrow_and_update(),
            Leadership::Own | Leadership::Other { unfit: None, .. }
        ) {
            let path = log_directory.join(FILE);
            let _ =
                tasks::spawn_blocking(|| File::create(path)?.set_modified(SystemTime::now())).await;
        }
        let _ = tokio::time::timeout(TOUCH_INTERVAL, leadership.changed()).await;
    }
}

/// Fails if `directory` belongs to a replica that is not running, or has not caught up.
pub fn require_current_copy(directory: &Path) -> Result<(), Error> {
    let log_directory = directory.join(REPLICATION_DIRECTORY);
    let touched = fs::metadata(log_directory.join(FILE)).and_then(|file| file.modified());
    let is_recent = touched.is_ok_and(|touched| touched.elapsed().unwrap_or_default() < MAX_AGE);
    if is_recent || !log_directory.exists() {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{} belongs to a replica that is not ready, and may lack confirmed messages; use a replica \
         whose /readyz is 200, or run `ferrymq store recover` first if the group is lost",
        directory.display()
    )))
}
