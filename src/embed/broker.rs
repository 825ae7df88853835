//! Starts and stops an embedded broker.

use std::fmt;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use ferrymq_admin::BrokerState;
use ferrymq_system::tasks::{self, PanicMonitor, TaskGroup};
use tokio::runtime::{self, Handle};
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::channel::TaskSpawner;
use super::{Client, Error};
use crate::config::{Config, Endpoint, Listener};
use crate::server::Server;

/// A running broker, on threads of its own. Dropping it [stops](Self::stop) it.
///
/// ```
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let broker = ferrymq::Broker::builder().listen("127.0.0.1:0").start()?;
/// let url = format!("amqp://{}", broker.addresses()[0]);
/// # assert!(!url.ends_with(":0"));
/// broker.stop()?;
/// # Ok(()) }
/// ```
pub struct Broker {
    started: Started,
    thread: Option<JoinHandle<Result<(), Error>>>,
    /// Why the broker stopped by itself. It is set once all of its tasks have ended.
    failure: Arc<SetOnce<String>>,
}

/// What the broker's thread reports to [`Builder::start`] once it is serving.
struct Started {
    spawner: TaskSpawner,
    addresses: Vec<SocketAddr>,
    http_addresses: Vec<SocketAddr>,
}

/// Configures and starts a [`Broker`]. By default the broker keeps messages in memory and opens no
/// port.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing runs until `start`"]
pub struct Builder {
    data_dir: Option<PathBuf>,
    listen: Vec<String>,
    http: Option<String>,
    config: Option<PathBuf>,
    forget_users: bool,
}

impl Broker {
    /// Starts a broker that has no port and keeps nothing on disk.
    pub fn in_memory() -> Result<Self, Error> {
        Self::builder().start()
    }

    /// Returns a builder, for a broker with ports, a data directory or other settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Creates an in-process client, which needs no login and may do anything.
    pub fn client(&self) -> Client {
        Client::new(self.started.spawner.clone())
    }

    /// Returns the addresses on which the broker accepts STOMP and AMQP clients.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.started.addresses
    }

    /// Returns the addresses on which the broker serves the console, the HTTP API and the metrics.
    pub fn http_addresses(&self) -> &[SocketAddr] {
        &self.started.http_addresses
    }

    /// Runs `future` to completion, for a program or a test that has no async runtime.
    ///
    /// # Panics
    /// It panics if it is called from an async task. Use `.await` there.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.started.spawner.runtime.block_on(future)
    }

    /// Waits until the broker has stopped by itself, because its journal failed or one of its tasks
    /// panicked, and returns the cause. By then its ports are closed. While the broker is healthy,
    /// this never returns.
    pub async fn failed(&self) -> Error {
        Error::broker(self.failure.wait().await.as_str())
    }

    /// Closes every client, and makes all that they sent and acknowledged durable. It blocks until
    /// the ports and the data directory are free.
    ///
    /// # Errors
    /// The journal had failed or a task had panicked, which stopped the broker at that moment.
    pub fn stop(mut self) -> Result<(), Error> {
        self.stop_and_join()
    }

    fn stop_and_join(&mut self) -> Result<(), Error> {
        let TaskSpawner { stopping, runtime, .. } = &self.started.spawner;
        stopping.cancel();
        // A task on the broker's own runtime must not join the thread, which would wait for that
        // task.
        let is_inside = Handle::try_current().is_ok_and(|current| current.id() == runtime.id());
        self.thread.take().filter(|_| !is_inside).map_or(Ok(()), join)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        // The broker's thread has logged any failure.
        let _ = self.stop_and_join();
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("addresses", &self.addresses()).finish_non_exhaustive()
    }
}

impl Builder {
    /// Keeps persistent messages in this directory, which is made if it is missing.
    pub fn data_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.data_dir = Some(directory.into());
        self
    }

    /// Adds a `spawner:port` for STOMP and AMQP clients. Port 0 picks a free one.
    pub fn listen(mut self, address: impl ToString) -> Self {
        self.listen.push(address.to_string());
        self
    }

    /// Serves the console, the HTTP API and the metrics at a `spawner:port`. Port 0 picks a free one.
    pub fn http(mut self, address: impl ToString) -> Self {
        self.http = Some(address.to_string());
        self
    }

    /// Reads limits, policies, users and other settings from a file, as `ferrymq serve --config`
    /// does. The builder's other methods override the file. The broker uses no port or directory
    /// unless the file or a method names it. The file is read once, and is not reloaded.
    pub fn config(mut self, file: impl Into<PathBuf>) -> Self {
        self.config = Some(file.into());
        self
    }

    /// Opens data that has had users although their file is gone, as `ferrymq serve --forget-users`
    /// does. Socket clients then need no login. It is needed for one start only.
    pub fn forget_users(mut self) -> Self {
        self.forget_users = true;
        self
    }

    /// Starts the broker, and blocks until the journal is recovered and every port accepts
    /// connections.
    pub fn start(self) -> Result<Broker, Error> {
        let config = self.into_config()?;
        let (report, started) = mpsc::channel();
        let failure = Arc::new(SetOnce::new());
        let for_thread = Arc::clone(&failure);
        // The broker gets its own thread, because a runtime can be neither entered nor dropped
        // inside the caller's runtime.
        let thread = thread::Builder::new().name("ferrymq".into()).spawn(move || {
            run(config, report).inspect_err(|error| {
                let _ = for_thread.set(error.to_string());
                tracing::error!("the broker has failed: {error}");
            })
        });
        let thread = thread.map_err(Error::broker)?;
        match started.recv() {
            Ok(started) => Ok(Broker { started, thread: Some(thread), failure }),
            Err(_) => join(thread).and(Err(Error::Closed)),
        }
    }

    fn into_config(self) -> Result<Config, Error> {
        let endpoint = |text: &String| {
            text.parse().map_err(|why| Error::broker(format!("cannot listen on {text:?}: {why}")))
        };
        let plain = |address| Listener { address, dialect: Default::default() };
        let mut config = match &self.config {
            Some(file) => Config::load(Some(file)).map_err(Error::broker)?,
            None => Config::default(),
        };
        if config.store.is_some() || !config.replicas.is_empty() {
            // With failover, in-process clients would have to follow each change of the active
            // broker.
            return Err(Error::broker("an embedded broker cannot have a `store` or `replicas`"));
        }
        if config.log.is_some() {
            return Err(Error::broker(
                "an embedded broker cannot have `log`: its program sets that",
            ));
        }
        config.forget_users = self.forget_users;
        config.in_memory =
            self.data_dir.is_none() && (config.in_memory || config.data_dir.is_none());
        // The fallback is a directory that is never created, so that the broker cannot find another
        // broker's users file.
        let unused_directory = || Some(format!("ferrymq-{}", Uuid::new_v4()).into());
        config.data_dir = self.data_dir.or(config.data_dir).or_else(unused_directory);
        config.http = self.http.as_ref().map(endpoint).transpose()?.or(config.http);
        if !self.listen.is_empty() {
            let listeners = self.listen.iter().map(|text| endpoint(text).map(plain));
            config.listeners = listeners.collect::<Result<_, _>>()?;
        }
        // An empty endpoint opens no port, whereas a missing setting would open the default ports.
        config.http.get_or_insert(Endpoint(Vec::new()));
        if config.listeners.is_empty() {
            config.listeners.push(plain(Endpoint(Vec::new())));
        }
        Ok(config)
    }
}

/// Runs the broker on a runtime of its own until it is stopped, fails or panics.
fn run(config: Config, report: mpsc::Sender<Started>) -> Result<(), Error> {
    let monitor = PanicMonitor::default();
    monitor.attach_to_thread();
    let for_threads = monitor.clone();
    let mut builder = runtime::Builder::new_multi_thread();
    builder.thread_name("ferrymq").on_thread_start(move || for_threads.attach_to_thread());
    let runtime = builder.enable_all().build().map_err(Error::broker)?;
    // After a panic there is no orderly shutdown, which would confirm work on a broken router.
    let serve_until_panic = async {
        tokio::select! {
            biased;
            () = monitor.panicked() => Ok(()),
            served = serve(config, report) => served,
        }
    };
    let block = || tasks::run_monitored(|| runtime.block_on(serve_until_panic));
    let served = catch_unwind(AssertUnwindSafe(block));
    // Dropping the runtime ends every task, which closes every socket and in-process client.
    drop(runtime);
    match (served, monitor.message()) {
        (Ok(served), None) => served,
        (_, message) => {
            Err(Error::broker(format!("the broker panicked: {}", message.unwrap_or_default())))
        }
    }
}

async fn serve(config: Config, report: mpsc::Sender<Started>) -> Result<(), Error> {
    let limits = config.limits.for_protocols();
    let server = Server::start(config, None).await.map_err(Error::broker)?;
    let router = match &*server.state.borrow() {
        BrokerState::Active(router, ..) => Arc::downgrade(router),
        BrokerState::NotReady(why) => return Err(Error::broker(why.to_string())),
    };
    let (stopping, tasks) = (CancellationToken::new(), TaskGroup::default());
    let _ = report.send(Started {
        spawner: TaskSpawner {
            router,
            limits,
            runtime: Handle::current(),
            stopping: stopping.clone(),
            tasks: tasks.clone(),
        },
        addresses: server.addresses.clone(),
        http_addresses: server.http_addresses.clone(),
    });
    let stop = async {
        stopping.cancelled().await;
        tasks.join().await;
    };
    server.run_until(stop).await.map_err(Error::broker)
}

fn join(thread: JoinHandle<Result<(), Error>>) -> Result<(), Error> {
    thread.join().unwrap_or_else(|_| Err(Error::broker("the broker panicked")))
}
