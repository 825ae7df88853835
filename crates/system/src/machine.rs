//! The size of the machine that the broker runs on.

use std::sync::LazyLock;

use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// The memory that is assumed if the system does not report any.
const ASSUMED_MEMORY: u64 = 4 << 30;

/// The memory that this process may use: that of its control group, or else of the machine.
pub static MEMORY: LazyLock<u64> =
    LazyLock::new(|| read_memory().filter(|bytes| *bytes > 0).unwrap_or(ASSUMED_MEMORY));

fn read_memory() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing(),
    );
    let limits = system.process(pid).and_then(|process| process.cgroup_limits());
    Some(limits.map_or(system.total_memory(), |limits| limits.total_memory))
}
