//! `ferrymq reload`, which makes a running broker reload its settings file.

use std::process::ExitCode;

use ferrymq_admin::ReloadState;
use ferrymq_cli::BrokerOptions;

pub(super) const DETAILS: &str = "It returns once the settings are in force. The exit code is 1 if \
the broker refuses the file,\nwhich changes nothing, or if a changed key needs a restart.";

pub(super) fn run(broker: BrokerOptions) -> ExitCode {
    ferrymq_cli::post(broker, "/api/reload", report)
}

fn report(
    ReloadState { file, needs_restart, overridden, .. }: ReloadState,
) -> Result<String, String> {
    let mut text = format!("reloaded {}", file.unwrap_or_default());
    if !overridden.is_empty() {
        text += &format!("; a flag or the environment overrides {}", overridden.join(", "));
    }
    match needs_restart.join(", ") {
        keys if keys.is_empty() => Ok(text),
        keys => Err(format!("{text}; these settings need a restart: {keys}")),
    }
}
