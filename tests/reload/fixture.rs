//! Rewrites and reloads the settings file of a running broker.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::client::{Api, Response};
use crate::common::{Broker, Frame, Stomp};

pub(crate) const LISTENER: &str = "[[listener]]\naddress = '127.0.0.1:0'\n";

/// Returns the whole file for these settings, as [`Broker::with_settings`] writes it. The settings
/// begin on its third line.
pub(crate) fn whole_file(settings: &str) -> String {
    let listener = if settings.contains("[[listener]]") { "" } else { LISTENER };
    format!("data_dir = 'data'\nhttp = '127.0.0.1:0'\n{settings}\n{listener}")
}

pub(crate) fn policy(queues: &str, keys: &str) -> String {
    format!("[[policy]]\nqueues = '{queues}'\n{keys}\n")
}

impl Broker {
    pub(crate) fn settings_file(&self) -> PathBuf {
        self.log_file().with_file_name("settings.toml")
    }

    pub(crate) fn write_settings(&self, settings: &str) {
        let next = self.settings_file().with_extension("next");
        fs::write(&next, whole_file(settings)).unwrap();
        fs::rename(next, self.settings_file()).unwrap();
    }

    pub(crate) fn try_reload(&self, settings: &str) -> Response {
        self.write_settings(settings);
        Api::of(self).call("POST", "reload", "")
    }

    #[track_caller]
    pub(crate) fn reload(&self, settings: &str) -> Value {
        self.try_reload(settings).ok()
    }

    /// Returns one of the settings in force on a queue.
    #[track_caller]
    pub(crate) fn setting(&self, queue: &str, name: &str) -> Value {
        let all = self.json(&format!("/api/queues/{queue}/settings"));
        let found = all["items"].as_array().unwrap().iter().find(|item| item["name"] == name);
        found.cloned().unwrap_or_default()
    }
}

#[track_caller]
pub(crate) fn assert_refused(answer: Frame, words: &str) {
    assert!(answer.header("message").is_some_and(|why| why.contains(words)), "{answer:?}");
}

pub(crate) fn try_send(client: &mut Stomp, to: &str, body: impl AsRef<[u8]>) -> Frame {
    client.round_trip("SEND", &[("destination", to)], body)
}
