//! The fixture that runs the real broker binary, and helpers that wait for a condition.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// How long a test waits for something that should happen.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);

/// Returns a command for the `ferrymq` binary, with no arguments.
pub(crate) fn ferrymq() -> Command {
    Command::new(env!("CARGO_BIN_EXE_ferrymq"))
}

/// Polls until `condition` holds, and fails the test after [`TIMEOUT`].
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        sleep(Duration::from_millis(10));
    }
}

/// Fails the test if a process has written a panic to its standard error. In a debug build, a panic
/// ends only one task, so the process may otherwise look healthy.
#[track_caller]
pub(crate) fn assert_no_panic(log: &str) {
    if let Some(start) = log.find("panicked at") {
        panic!("the log has a panic: {:.2000}", &log[start..]);
    }
}

/// A `ferrymq serve` process on free ports, with its own data directory. Dropping it kills the
/// process, and fails the test if the broker panicked in any of its runs.
pub(crate) struct Broker {
    pub(crate) address: SocketAddr,
    pub(crate) http: SocketAddr,
    process: Child,
    temp_dir: TempDir,
}

impl Broker {
    pub(crate) fn start() -> Self {
        Self::with_settings("")
    }

    /// Starts a broker with these settings. Any `[[listener]]` in them must use `127.0.0.1:0`.
    pub(crate) fn with_settings(toml: &str) -> Self {
        let temp_dir = TempDir::new().unwrap();
        let listener = "[[listener]]\naddress = '127.0.0.1:0'";
        let listener = if toml.contains("[[listener]]") { "" } else { listener };
        let settings = format!("data_dir = 'data'\nhttp = '127.0.0.1:0'\n{toml}\n{listener}");
        fs::write(temp_dir.path().join("settings.toml"), settings).unwrap();
        let (process, address, http) = spawn(&mut command(&temp_dir), &temp_dir);
        Self { address, http, process, temp_dir }
    }

    pub(crate) fn data_dir(&self) -> PathBuf {
        self.temp_dir.path().join("data")
    }

    /// Returns the command that starts this broker.
    pub(crate) fn command(&self) -> Command {
        command(&self.temp_dir)
    }

    /// Kills the broker with SIGKILL, and waits for it to exit.
    pub(crate) fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub(crate) fn stop_with(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.process.wait().unwrap()
    }

    /// Starts the stopped broker again, on new ports.
    pub(crate) fn restart(&mut self) {
        self.restart_with(|command| command);
    }

    /// Starts the stopped broker again, with extra flags or variables for this run only.
    pub(crate) fn restart_with(&mut self, adjust: impl FnOnce(&mut Command) -> &mut Command) {
        (self.process, self.address, self.http) =
            spawn(adjust(&mut self.command()), &self.temp_dir);
    }

    pub(crate) fn crash_and_restart(&mut self) {
        self.kill();
        self.restart();
    }

    pub(crate) fn stop_and_restart(&mut self) {
        assert!(self.stop_with(Signal::TERM).success());
        self.restart();
    }

    pub(crate) fn log_file(&self) -> PathBuf {
        self.temp_dir.path().join("log")
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.log_file()).unwrap()
    }

    #[track_caller]
    pub(crate) fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    pub(crate) fn resident_bytes(&self) -> usize {
        self.process_bytes("VmRSS:")
    }

    pub(crate) fn peak_resident_bytes(&self) -> usize {
        self.process_bytes("VmHWM:")
    }

    /// Returns the `/proc` paths of the broker's open spill files, which are unlinked temporary
    /// files.
    pub(crate) fn spill_files(&self) -> Vec<PathBuf> {
        let is_spill = |path: &PathBuf| {
            let target = fs::read_link(path).unwrap_or_default();
            let name = target.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with('#') || name.starts_with(".tmp")
        };
        let open = fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap();
        open.map(|entry| entry.unwrap().path()).filter(is_spill).collect()
    }

    fn process_bytes(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    }

    /// Sends a GET to the HTTP port and returns the raw response. Each header must end with CRLF.
    pub(crate) fn get(&self, path: &str, headers: &str) -> String {
        let mut stream = TcpStream::connect(self.http).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nConnection: close\r\n{headers}\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    /// Returns a number from the API's overview, such as `memory_used` or `counts/expired`.
    #[track_caller]
    pub(crate) fn statistic(&self, path: &str) -> usize {
        let overview = self.json("/api/overview");
        let statistic = overview.pointer(&format!("/{path}")).and_then(|value| value.as_u64());
        statistic.unwrap_or_else(|| panic!("{overview}")) as usize
    }

    /// Sends a GET to the API and returns the JSON body.
    pub(crate) fn json(&self, path: &str) -> serde_json::Value {
        let response = self.get(path, "Host: localhost\r\n");
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    /// Returns the number of messages in a queue, or 0 if the queue does not exist.
    pub(crate) fn depth(&self, queue: &str) -> u64 {
        self.json(&format!("/api/queues/{queue}"))["messages"].as_u64().unwrap_or(0)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "the broker's log ends:\n{}",
                lines[lines.len().saturating_sub(12)..].join("\n")
            );
        } else {
            assert_no_panic(&self.log());
        }
    }
}

fn command(temp_dir: &TempDir) -> Command {
    let mut command = ferrymq();
    command.args(["serve", "--config"]).arg(temp_dir.path().join("settings.toml"));
    command
}

fn spawn(command: &mut Command, temp_dir: &TempDir) -> (Child, SocketAddr, SocketAddr) {
    let log = temp_dir.path().join("log");
    let stderr = File::options().create(true).append(true).open(&log).unwrap();
    let mut process = command.stdout(Stdio::piped()).stderr(stderr).spawn().unwrap();
    let lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.take_while(|line| !line.starts_with("ready")).collect();
    let address = |prefix| {
        let address = lines.iter().find_map(|line| line.strip_prefix(prefix)?.parse().ok());
        address.unwrap_or_else(|| {
            panic!("the broker did not start: {}", fs::read_to_string(&log).unwrap())
        })
    };
    (process, address("listening on "), address("http on "))
}
