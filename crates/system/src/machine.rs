//! The memory of the machine that the broker runs on, and how much of it the process takes.

use std::sync::LazyLock;

use sysinfo::{MemoryRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// The memory that is assumed if the system does not report any.
const ASSUMED_MEMORY: u64 = 4 << 30;

/// The memory that this process may use: that of its control group, or else of the machine.
pub static MEMORY: LazyLock<u64> =
    LazyLock::new(|| read_memory().filter(|bytes| *bytes > 0).unwrap_or(ASSUMED_MEMORY));

/// Measures the resident memory of this process.
pub(crate) struct ResidentMemory(Option<System>);

impl Default for ResidentMemory {
    fn default() -> Self {
        Self(System::new().ok())
    }
}

impl ResidentMemory {
    /// Returns the size in bytes, or zero if the system does not report it.
    pub(crate) fn read(&mut self) -> usize {
        self.0.as_mut().and_then(this_process).map_or(0, |process| process.memory() as usize)
    }
}

/// Returns how much of the resident memory is the program's code and other mapped files, or zero if the
/// system does not report it.
pub(crate) fn file_backed_memory() -> usize {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = statm.split(' ').nth(2).and_then(|pages| pages.parse::<usize>().ok());
    pages.unwrap_or(0) * rustix::param::page_size()
}

fn this_process(system: &mut System) -> Option<&Process> {
    let (pid, kind) = (Pid::from_u32(std::process::id()), ProcessRefreshKind::nothing());
    let kind = kind.without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, kind);
    system.process(pid)
}

fn read_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let limits = this_process(&mut system).and_then(Process::cgroup_limits);
    Some(limits.map_or(system.total_memory(), |limits| limits.total_memory))
}
