//! Checks that the broker starts its tasks through `ferrymq_system::tasks`, which reports a panic
//! so that an embedded broker can stop.

mod source_files;

use std::fs;

/// The ways to start a task or a thread whose panic nobody would notice.
const UNMONITORED: [&str; 5] =
    ["tokio::spawn", "task::spawn", "thread::spawn", "JoinSet", "TaskTracker"];

const EXEMPT: [&str; 6] = [
    // No embedded broker runs this code, and the binary aborts on a panic.
    "src/cli",
    "crates/cli",
    "crates/perf",
    "crates/store-postgres",
    // This code reports a panic, or passes it on to a task that does.
    "crates/system/src/tasks",
    "crates/admin/src/metrics",
];

#[test]
fn the_brokers_tasks_are_started_so_that_a_panic_is_reported() {
    for directory in ["src", "crates", "protocols"] {
        for path in source_files::find(directory, "rs") {
            let module = path.with_extension("");
            let is_test = module.iter().any(|part| part == "tests");
            if is_test || EXEMPT.iter().any(|prefix| module.starts_with(prefix)) {
                continue;
            }
            let source = fs::read_to_string(&path).unwrap();
            let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for call in UNMONITORED {
                assert!(!code.contains(call), "{path:?} uses {call}, not ferrymq_system::tasks");
            }
        }
    }
}
