//! A fixture that creates a users file.

use std::io::Write;
use std::process::Stdio;

use tempfile::TempDir;

use super::ferrymq;

/// The password of every test user.
pub(crate) const PASSWORD: &str = "correct-horse";

/// Returns the headers with which a test user logs in over STOMP.
pub(crate) fn login(user: &str) -> [(&str, &str); 2] {
    [("login", user), ("passcode", PASSWORD)]
}

/// A users file in a temporary directory.
pub(crate) struct Users(TempDir);

impl Users {
    /// Creates the file. Each user is a name followed by flags for `ferrymq user add`.
    pub(crate) fn of(users: &[&[&str]]) -> Self {
        let temp_dir = TempDir::new().unwrap();
        for user in users {
            let mut command = ferrymq();
            command
                .args(["user", "add"])
                .args(*user)
                .arg("--users")
                .arg(temp_dir.path().join("users"));
            let mut process = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
            writeln!(process.stdin.take().unwrap(), "{PASSWORD}").unwrap();
            assert!(process.wait().unwrap().success());
        }
        Self(temp_dir)
    }

    /// Returns the line of settings that points a broker at this file.
    pub(crate) fn setting(&self) -> String {
        format!("users = {:?}\n", self.0.path().join("users"))
    }
}
