//! Runs fe2o3-amqp for the tests. `harness/drivers.py` describes the requests.

mod description;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use description::Description;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
struct Request {
    port: u16,
    user: Option<String>,
    password: Option<String>,
    ca: Option<PathBuf>,
    address: String,
    /// The message to send. A request to receive has none.
    message: Option<Description>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    for line in std::io::stdin().lines() {
        let request = serde_json::from_str(&line?)?;
        let outcome = tokio::time::timeout(TIMEOUT, serve(request)).await;
        match outcome.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(message) => println!("{}", json!({ "message": message })),
            Err(error) => println!("{}", json!({ "error": format!("{error:?}") })),
        }
    }
    Ok(())
}

async fn open(request: &Request) -> Result<ConnectionHandle<()>> {
    let mut builder = Connection::builder().container_id("fe2o3-driver");
    if let Some((username, password)) = request.user.clone().zip(request.password.clone()) {
        builder = builder.sasl_profile(SaslProfile::Plain { username, password });
    }
    let Some(ca) = &request.ca else {
        return Ok(builder.open(format!("amqp://127.0.0.1:{}", request.port).as_str()).await?);
    };
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca)?)?;
    #[expect(deprecated, reason = "the broker uses ring, so it is already built")]
    let config = ClientConfig::builder_with_provider(crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let socket = TcpStream::connect(("127.0.0.1", request.port)).await?;
    let tls = TlsConnector::from(Arc::new(config)).connect("localhost".try_into()?, socket).await?;
    Ok(builder.open_with_stream(tls).await?)
}

async fn serve(request: Request) -> Result<Option<Description>> {
    let mut connection = open(&request).await?;
    let mut session = Session::begin(&mut connection).await?;
    let received = if let Some(message) = request.message {
        let mut sender = Sender::attach(&mut session, "sender", request.address).await?;
        let outcome = sender.send(message.build()?).await?;
        outcome.accepted_or_else(|outcome| format!("{outcome:?}"))?;
        sender.close().await?;
        None
    } else {
        let mut receiver = Receiver::attach(&mut session, "receiver", request.address).await?;
        let delivery = receiver.recv().await?;
        receiver.accept(&delivery).await?;
        receiver.close().await?;
        Some(Description::of(delivery.into_message())?)
    };
    session.end().await?;
    connection.close().await?;
    Ok(received)
}
