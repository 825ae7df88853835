//! Lists the repository's files, for the tests that check its source and its manual.

use std::fs;
use std::path::{Path, PathBuf};

/// Returns every file under `directory` that has this extension.
pub(crate) fn find(directory: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(find(path, extension));
        } else if path.extension().is_some_and(|found| found == extension) {
            files.push(path);
        }
    }
    files
}
